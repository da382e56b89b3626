"""Tunes one stencil source on every backend present.

python examples/tune_stencil.py [seconds for each]
"""

import sys
from pathlib import Path

import numpy as np

import spoc

SOURCE = Path(__file__).with_name("stencil.cl")
PARAMS = {
    "BLOCK_X": [16, 32, 64, 128],
    "BLOCK_Y": [1, 2, 4, 8],
    "TILE_X": [1, 2, 4],
    "TILE_Y": [1, 2, 4],
    "SPREAD": [0, 1],
    "UNROLL": [1, 7],
}


def stencil_data(size):
    """The kernel's arguments, and the right output. `size` is a multiple of 512."""
    rng = np.random.default_rng(0)
    image, weights = rng.random((size + 6, size + 6), np.float32), rng.random((7, 7), np.float32)
    expected = sum(weight * image[y : y + size, x : x + size] for (y, x), weight in np.ndenumerate(weights))
    return [np.zeros_like(expected), image, weights, np.int32(size), np.int32(size)], expected


def stencil_problem(args, expected):
    return spoc.Problem(
        SOURCE,
        "stencil",
        args,
        PARAMS,
        constraints=["BLOCK_X * BLOCK_Y <= 512"],
        grid=("width // (BLOCK_X * TILE_X)", "height // (BLOCK_Y * TILE_Y)"),
        block=("BLOCK_X", "BLOCK_Y"),
        outputs=[0],
        expected={0: expected},
    )


if __name__ == "__main__":
    config = spoc.TuningConfig(max_tuning_time_secs=float(sys.argv[1]) if sys.argv[1:] else 10)
    problem = stencil_problem(*stencil_data(1024))
    for backend in dict.fromkeys(device.backend for device in spoc.list_devices()):
        tuner = spoc.KernelTuner.for_backend(backend, config)
        print(f"{tuner.device.id} ({tuner.device.name})")
        print(tuner.tune(problem, progress=True), end="\n\n")
