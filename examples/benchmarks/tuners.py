"""spoc's tuner beside Kernel Tuner and `triton.autotune`. Each runs in a new process, with cold caches.

python examples/benchmarks/tuners.py kernel-tuner | triton | repeats
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import report

import spoc

sys.path.append(str(Path(__file__).parent.parent))
from tune_stencil import PARAMS, SOURCE, stencil_data, stencil_problem

CACHES = ("SPOC_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "POCL_CACHE_DIR", "XDG_CACHE_HOME")


def cold(contender, *args):
    """What the contender returns, and the seconds that its tuning call took."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | dict.fromkeys(CACHES, folder)
        command = [sys.executable, __file__, contender.__name__, *map(str, args)]
        return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def finish(tune):
    start = time.perf_counter()
    print("\n" + json.dumps([tune(), time.perf_counter() - start]))


def data_for(device):
    return stencil_data(2048 if device.info.kind == "gpu" else 1024)


def spoc_on_stencil(name, seconds=10):
    config = spoc.TuningConfig(min_improvement_threshold=0, max_tuning_time_secs=float(seconds))
    tuner = spoc.KernelTuner.for_backend(name, config)
    problem = stencil_problem(*data_for(tuner.device))
    finish(lambda: tuner.tune(problem).best.params)


def kernel_tuner_on_stencil(name):
    device = spoc.get_device(name)
    (args, expected), native = data_for(device), device.default_stream.handle.device
    import kernel_tuner
    import pyopencl

    def tune():
        results, _ = kernel_tuner.tune_kernel(
            *("stencil", SOURCE.read_text(), expected.shape, args, PARAMS),
            grid_div_x=["BLOCK_X", "TILE_X"],
            grid_div_y=["BLOCK_Y", "TILE_Y"],
            block_size_names=["BLOCK_X", "BLOCK_Y"],
            restrictions=["BLOCK_X * BLOCK_Y <= 512"],
            answer=[expected, None, None, None, None],
            atol=1e-3,
            lang="OpenCL",
            platform=pyopencl.get_platforms().index(native.platform),
            quiet=True,
        )
        timed = sorted((r for r in results if isinstance(r.get("time"), float)), key=lambda result: result["time"])
        return [{key: int(result[key]) for key in PARAMS} for result in timed]

    finish(tune)


def remeasure(device, configurations):
    """Times of the stencil's configurations, interleaved, each over the best of them."""
    args, _ = data_for(device)
    size, buffers, launches = int(args[-1]), [spoc.to_device(device, array) for array in args[:3]], {}
    for p in configurations:
        grid = (size // (p["BLOCK_X"] * p["TILE_X"]), size // (p["BLOCK_Y"] * p["TILE_Y"]))
        kernel = spoc.compile_kernel(device, SOURCE, "stencil", p)
        launches[str(p)] = kernel.bind(*buffers, size, size, grid=grid, block=(p["BLOCK_X"], p["BLOCK_Y"]))
    launches["the first again"] = next(iter(launches.values()))  # so that there are two even if all agree
    budget_ms = 1500 if device.info.kind == "gpu" else 15_000
    ratios = spoc.bench.compare(device, launches, precision=0.003, budget_ms=budget_ms).ratios
    return [ratios[str(p)] / min(ratios.values()) for p in configurations]


def against_kernel_tuner():
    device = spoc.get_device("opencl")
    (ours, our_secs), (ranking, their_secs) = cold(spoc_on_stencil, device.id), cold(kernel_tuner_on_stencil, device.id)
    ratios = remeasure(device, [ours, *ranking[:12]])
    print(f"{device.name}: {len(ranking)} configurations; spoc chose {ours}, and Kernel Tuner {ranking[0]}")
    report("spoc's winner / the best", ratios[0], at_most=1.02, detail=f"Kernel Tuner's: {ratios[1]:.3f}")
    most = 0.2 if device.info.kind == "gpu" else 0.333
    report(
        "wall time / Kernel Tuner's",
        our_secs / their_secs,
        at_most=most,
        detail=f"{our_secs:.1f} against {their_secs:.1f} s",
    )


def triton_operands():
    import torch
    from tune_triton import SIZE

    return [torch.randn(SIZE, SIZE, device="cuda", dtype=torch.float16) for _ in range(2)]


def spoc_on_triton():
    from tune_triton import triton_problem

    tuner = spoc.KernelTuner.for_backend(
        "cuda", spoc.TuningConfig(min_improvement_threshold=0, max_tuning_time_secs=100)
    )
    problem = triton_problem(*triton_operands())
    finish(lambda: tuner.tune(problem).best.params)


def triton_on_triton():
    import triton
    import tune_triton

    a, b = triton_operands()
    configs = [triton.Config(p, num_warps=p.pop("num_warps")) for p in spoc.tuning.Space(tune_triton.PARAMS)]
    kernel, c = triton.autotune(configs, key=[])(tune_triton.product), a @ b

    def tune():
        kernel[tune_triton.grid](a, b, c, tune_triton.SIZE)
        return {**kernel.best_config.kwargs, "num_warps": kernel.best_config.num_warps}

    finish(tune)


def against_triton():
    from tune_triton import SIZE, grid, product

    (ours, our_secs), (theirs, their_secs) = cold(spoc_on_triton), cold(triton_on_triton)
    a, b = triton_operands()
    c = a @ b
    winners = {
        name: lambda p=p: product[grid(p)](a, b, c, SIZE, **p) for name, p in (("Triton", theirs), ("spoc", ours))
    }
    report(
        "spoc's winner / Triton's",
        spoc.bench.compare(spoc.get_device("cuda"), winners).ratios["spoc"],
        at_most=1.01,
        detail=f"{ours}, {theirs}",
    )
    report(
        "wall time / triton.autotune's",
        our_secs / their_secs,
        at_most=0.5,
        detail=f"{our_secs:.1f} against {their_secs:.1f} s",
    )


def repeats(seconds=10):
    device = spoc.get_device()
    winners = [cold(spoc_on_stencil, device.id, seconds)[0] for _ in range(10)]
    ratios = remeasure(device, winners)
    report(
        "ten identical runs: slowest winner / fastest",
        max(ratios) / min(ratios),
        at_most=1.02,
        detail=f"{len(set(map(str, winners)))} distinct",
    )


COMMANDS = {"kernel-tuner": against_kernel_tuner, "triton": against_triton, "repeats": repeats}
COMMANDS |= {f.__name__: f for f in (spoc_on_stencil, kernel_tuner_on_stencil, spoc_on_triton, triton_on_triton)}
if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
