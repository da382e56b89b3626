"""A script for Kernel Tuner, with only its import changed."""

import numpy as np

from spoc.compat import tune_kernel

source = """
__kernel void add(__global float *c, __global const float *a, __global const float *b, int n) {
    int i = get_group_id(0) * block_size_x + get_local_id(0);
    if (i < n) c[i] = a[i] + b[i];
}
"""
size = 100_000
a, b = np.random.default_rng(0).random((2, size), np.float32)

results, env = tune_kernel(
    "add",
    source,
    size,
    [np.zeros_like(a), a, b, np.int32(size)],
    {"block_size_x": [64, 128, 256]},
    answer=[a + b, None, None, None],
    metrics={"GB/s": lambda p: 12 * size / p["time"] / 1e6},
)
print(env["best_config"]["block_size_x"])
