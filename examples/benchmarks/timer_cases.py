"""The work that the timers are tried on."""

import time

# It spins on the GPU's own nanosecond clock, and so always ends. It compiles on both of NVIDIA's backends.
SPIN = """
__kernel void spin(ulong ns) {
  ulong start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < ns);
}
"""
ADD = """
__kernel void add(__global float4* z, __global const float4* x, __global const float4* y) {
  z[get_global_id(0)] = x[get_global_id(0)] + y[get_global_id(0)];
}
"""


def portable_cases(device):
    import numpy as np

    import spoc

    spin, add = spoc.compile_kernel(device, SPIN, "spin"), spoc.compile_kernel(device, ADD, "add")
    cases = {f"spin {us} µs": spin.bind(us * 1000, grid=1, block=1) for us in (1, 2, 10, 100, 1000)}
    x, y, z = (spoc.to_device(device, values) for values in np.random.default_rng(0).random((3, 1 << 23), np.float32))
    cases["add"] = add.bind(z, x, y, grid=(1 << 21) // 256, block=256)
    cases["add"]()
    assert np.array_equal(z.numpy(), x.numpy() + y.numpy())
    return cases


def all_cases(device):
    import torch

    rows, square = torch.randn(4096, 1024, device="cuda"), torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    return portable_cases(device) | {
        "softmax": lambda: torch.softmax(rows, 1),
        "matmul": lambda: square @ square,
        "chain of three": lambda: torch.softmax((square @ square).relu(), 1),
    }


def with_slow_host(fn):
    def delayed():
        end = time.perf_counter() + 200e-6
        while time.perf_counter() < end:
            pass
        fn()

    return delayed
