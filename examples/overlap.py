"""Overlaps copying with computing. No event is written by hand: spoc orders the streams by the data.

python examples/overlap.py [device]
"""

import sys

import numpy as np

import spoc

SOURCE = """
__kernel void damp(__global float* x, int rounds) {
  float value = x[get_global_id(0)];
  for (int i = 0; i < rounds; ++i) value = 0.999f * value + 0.001f;
  x[get_global_id(0)] = value;
}
"""

device = spoc.get_device(sys.argv[1] if sys.argv[1:] else None)
chunks, length, rounds = (16, 1 << 22, 2048) if device.info.kind == "gpu" else (4, 1 << 18, 64)
damp = spoc.compile_kernel(device, SOURCE, "damp")
values = np.random.default_rng(0).random((chunks, length), np.float32)
source, result = spoc.to_device(device, values, kind="pinned"), spoc.empty(device, values.shape, kind="pinned")
work = spoc.empty(device, values.shape)


def pipeline(upload, compute, download):
    for chunk in range(chunks):
        work[chunk].copy_from(source[chunk], stream=upload)
        damp(work[chunk], rounds, grid=length // 256, block=256, stream=compute)
        result[chunk].copy_from(work[chunk], stream=download)


one, three = [device.current_stream] * 3, [device.create_stream() for _ in range(3)]
print(
    spoc.bench.compare(device, {"one stream": lambda: pipeline(*one), "three": lambda: pipeline(*three)}, cache="warm")
)

result.copy_from(np.zeros_like(values))
pipeline(*three)
np.testing.assert_allclose(result.numpy(), 1 + (values - 1) * 0.999**rounds, rtol=1e-3, atol=1e-4)
