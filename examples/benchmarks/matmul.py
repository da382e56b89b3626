"""spoc's tuned matmul beside cuBLAS (through PyTorch) and CLBlast on a GPU, or beside NumPy's OpenBLAS on a CPU.

python examples/benchmarks/matmul.py [--no-search] [MxNxK ...]

Shapes replace the usual nine. --no-search leaves out the comparison with the whole space's best.
"""

import math
import os
import sys

import clblast
import numpy as np
from common import interleaved, report
from interleaving import check, device_timer, geometric_mean, host_timer, new_tuner, time_in_turn

import spoc

CUBES = [(4096,) * 3, (8192,) * 3]
NINE = [(512,) * 3, (1024,) * 3, *CUBES, (16, 4096, 4096), (128, 14336, 4096), (4096, 14336, 4096), (1000,) * 3]
NINE.append((4097, 4095, 4093))
SEARCHED = [(1536, 2560, 3072), (48, 5120, 5120)]


def label(dtype, shape):
    return f"{dtype} {' × '.join(map(str, shape))}"


def ours(device, a, b, tuner):
    left, right = (
        spoc.from_dlpack(x) if device.backend == "cuda" else spoc.to_device(device, x.cpu().numpy()) for x in (a, b)
    )
    out = spoc.zeros(device, (len(a), b.shape[1]), left.dtype)
    return device, lambda: spoc.ops.matmul(left, right, out=out, tuner=tuner)


def tuned(device, shape, dtype, seconds=10.0):
    tuner = new_tuner(device, seconds)
    tuner.tune_matmul(*shape, dtype)
    return tuner


def operands(shape, dtype):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    m, n, k = shape
    return [torch.randn(size, dtype=getattr(torch, dtype), device="cuda") for size in ((m, k), (k, n))]


def against_cublas(device, shape, dtype, at_least):
    """The tuned kernel's speed relative to cuBLAS, and the default's relative to the tuned one."""
    import torch

    tuner, (a, b) = tuned(device, shape, dtype), operands(shape, dtype)
    out = a @ b
    contenders = {"tuned": ours(device, a, b, tuner), "default": ours(device, a, b, new_tuner(device))}
    ms = time_in_turn(
        contenders | {"cuBLAS": (device, lambda: torch.matmul(a, b, out=out))}, a.double() @ b.double(), dtype, 21
    )
    speeds = ", ".join(f"{name} {2 * math.prod(shape) / time / 1e9:.1f}" for name, time in ms.items())
    detail = f"{speeds} TFLOP/s; {tuner.get_statistics().trials_run} trials"
    report(f"{label(dtype, shape)} / cuBLAS", ms["cuBLAS"] / ms["tuned"], at_least=at_least, detail=detail)
    return ms["cuBLAS"] / ms["tuned"], ms["tuned"] / ms["default"]


def against_clblast(device, shape):
    tuner, (a, b) = tuned(device, shape, "float32"), operands(shape, "float32")
    (_, run), (peer, fetch) = ours(device, a, b, tuner), clblast.sgemm(device, a.cpu().numpy(), b.cpu().numpy())
    exact = (a.double() @ b.double()).cpu().numpy()
    peer()
    check("spoc", run().numpy(), exact, "float32"), check("CLBlast", fetch(), exact, "float32")
    ms = interleaved({"spoc": device_timer(device, run), "CLBlast": device_timer(device, peer)}, 11)
    detail = ", ".join(f"{name} {2 * math.prod(shape) / time / 1e9:.1f}" for name, time in ms.items()) + " TFLOP/s"
    report(f"{label('float32', shape)}, OpenCL / CLBlast", ms["CLBlast"] / ms["spoc"], at_least=1.3, detail=detail)


def against_the_whole_space(device, shape, dtype="bfloat16"):
    tuners = {"quick": tuned(device, shape, dtype), "whole": tuned(device, shape, dtype, seconds=600)}
    a, b = operands(shape, dtype)
    ms = time_in_turn(
        {name: ours(device, a, b, tuner) for name, tuner in tuners.items()}, a.double() @ b.double(), dtype, 41
    )
    detail = " of ".join(str(tuner.get_statistics().trials_run) for tuner in tuners.values()) + " candidates"
    report(f"{label(dtype, shape)}: time after 10 s / best", ms["quick"] / ms["whole"], at_most=1.03, detail=detail)


def on_gpu(device, shapes):
    results = [against_cublas(device, shape, "bfloat16", 0.97 if shape in CUBES else 0.85) for shape in shapes or NINE]
    report("bfloat16, geometric mean / cuBLAS", geometric_mean(ratio for ratio, _ in results), at_least=1.05)
    if not shapes:
        results += [against_cublas(device, shape, "float16", 0.97) for shape in CUBES]
        results.append(against_cublas(device, CUBES[0], "float32", 0.9))
        against_clblast(spoc.get_device("opencl"), CUBES[0])
    report("Default / tuned, geometric mean", geometric_mean(share for _, share in results), at_least=0.85)
    for shape in [] if "--no-search" in sys.argv else SEARCHED:
        against_the_whole_space(device, shape)


def on_cpu(device, shape):
    assert not {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & os.environ.keys(), "let OpenBLAS choose for itself"
    (m, n, k), rng = shape, np.random.default_rng()
    a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    left, right, out, product = spoc.to_device(device, a), spoc.to_device(device, b), spoc.empty(device, (m, n)), a @ b
    timers = {"OpenBLAS": host_timer(lambda: np.matmul(a, b, out=product))}
    for name, tuner in (("tuned", tuned(device, shape, "float32")), ("default", new_tuner(device))):

        def run(tuner=tuner):
            spoc.ops.matmul(left, right, out=out, tuner=tuner)
            device.synchronize()

        run()
        check(name, out.numpy(), a.astype(np.float64) @ b, "float32")
        timers[name] = host_timer(run)
    ms = interleaved(timers, 11)
    detail = ", ".join(f"{name} {2 * m * n * k / time / 1e6:.0f}" for name, time in ms.items()) + " GFLOP/s"
    report(f"{label('float32', shape)} / OpenBLAS", ms["OpenBLAS"] / ms["tuned"], at_least=0.7, detail=detail)


if __name__ == "__main__":
    best = spoc.get_device()
    given = [tuple(map(int, word.split("x"))) for word in sys.argv[1:] if not word.startswith("--")]
    print(best.name, best.info.platform, best.info.driver)
    if best.backend == "cuda":
        on_gpu(best, given)
    else:
        for size in given or [(1024,) * 3]:
            on_cpu(best, size)
