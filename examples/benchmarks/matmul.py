"""spoc's tuned matmul beside CLBlast and cuBLAS (through PyTorch), on each device present.

python examples/benchmarks/matmul.py [seconds to tune each]
"""

import functools
import sys
import tempfile

import clblast
import numpy as np
from common import interleaved, report

import spoc

ERROR_LIMITS = {"float32": 1e-5, "bfloat16": 4e-3}


def tuned(device, a, b):
    seconds = float(sys.argv[1]) if sys.argv[1:] else 10
    config = spoc.TuningConfig(max_tuning_time_secs=seconds, min_improvement_threshold=0, cache_dir=folder)
    tuner = spoc.KernelTuner.for_backend(device, config)
    winner = tuner.tune_matmul(len(a), len(a), len(a), a.dtype)
    print(f"  {device.id} {a.dtype}: {tuner.get_statistics().trials_run} trials, {winner.params}")
    left, right, out = spoc.to_device(device, a), spoc.to_device(device, b), spoc.zeros(device, a.shape, a.dtype)
    return device, lambda: spoc.ops.matmul(left, right, out=out, tuner=tuner), out.numpy


def cublas(device, a, b):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    left, right, out = (torch.from_dlpack(spoc.to_device(device, array)) for array in (a, b, np.zeros_like(a)))
    return device, lambda: torch.matmul(left, right, out=out), lambda: out.float().cpu().numpy()


def with_clblast(device, a, b):
    return device, *clblast.sgemm(device, a, b)


def race(size, dtype, makers):
    """GFLOP/s by name. Each contender is checked against float64, then timed in turn with a cold cache."""
    a, b = np.random.default_rng().standard_normal((2, size, size), np.float32).astype(spoc.device_dtype(dtype))
    exact, timers = a.astype(np.float64) @ b.astype(np.float64), {}
    for name, (make, device) in makers.items():
        device, run, fetch = make(device, a, b)
        run()
        error = np.linalg.norm(fetch().astype(np.float64) - exact) / np.linalg.norm(exact)
        assert error < ERROR_LIMITS[dtype], f"{name} is wrong: {error}"
        timers[name] = functools.partial(spoc.bench.do_bench, run, 0, 0, 1, 3, device=device, return_mode="median")
    return {name: 2 * size**3 / ms / 1e6 for name, ms in interleaved(timers, 11).items()}


def versus(label, speeds, ours, peer, at_least):
    detail = f"{speeds[ours]:,.0f} against {speeds[peer]:,.0f} GFLOP/s"
    report(f"{label}: {ours} / {peer}", speeds[ours] / speeds[peer], at_least=at_least, detail=detail)


with tempfile.TemporaryDirectory() as folder:
    best = spoc.get_device()
    if best.backend == "cuda":
        opencl = spoc.get_device("opencl")
        print(best.name, best.info.driver)
        makers = {"CUDA": (tuned, best), "cuBLAS": (cublas, best)}
        speeds = race(4096, "float32", makers | {"OpenCL": (tuned, opencl), "CLBlast": (with_clblast, opencl)})
        for ours in ("CUDA", "OpenCL"):
            versus("float32 4096³", speeds, ours, "CLBlast", 1.0)
            versus("float32 4096³", speeds, ours, "cuBLAS", 0.6)
        versus("bfloat16 4096³", race(4096, "bfloat16", makers), "CUDA", "cuBLAS", 0.5)
    else:
        for device in spoc.list_devices():
            print(device.name, device.info.platform, device.info.driver)
            speeds = race(1024, "float32", {"spoc": (tuned, device), "CLBlast": (with_clblast, device)})
            versus("float32 1024³", speeds, "spoc", "CLBlast", 1.5)
