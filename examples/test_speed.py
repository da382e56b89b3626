"""A benchmark for CI: pytest examples/test_speed.py --spoc-save new.json"""

from pathlib import Path

import numpy as np

import spoc

SIDE = 1024


def test_brighten(spoc_device, spoc_bench):
    kernel = spoc.compile_kernel(spoc_device, Path(__file__).with_name("pipeline.cl"), "brighten", defines={"TERMS": 1})
    pixels = np.random.default_rng(0).random(SIDE * SIDE, np.float32)
    image, out = spoc.to_device(spoc_device, pixels), spoc.empty(spoc_device, pixels.size)

    def run():
        kernel(out, image, 2.0, SIDE, grid=pixels.size // 256, block=256)

    spoc_bench(run, flops=pixels.size, bytes=2 * pixels.nbytes, budget_ms=200)
    np.testing.assert_array_equal(out.numpy(), 2 * pixels)
