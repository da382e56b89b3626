"""The other operations beside PyTorch on a GPU, or beside NumPy on a CPU.

python examples/benchmarks/operations.py [seconds to tune each; 0 runs the defaults]
"""

import functools
import sys

import numpy as np
from common import interleaved, report
from interleaving import check, device_timer, geometric_mean, host_timer, new_tuner, time_in_turn

import spoc
from spoc import ops

SECONDS = float(sys.argv[1]) if sys.argv[1:] else 10
SHAPES = [("float32", 16384, 4096), ("float32", 262144, 128), ("float32", 512, 131072), ("bfloat16", 16384, 4096)]
OURS = {
    "softmax": lambda x, weight, bias, **more: ops.softmax(x, **more),
    "layer norm": lambda x, weight, bias, **more: ops.layer_norm(x, weight, bias, **more),
    "transpose": lambda x, weight, bias, **more: ops.transpose(x, **more),
    "sum": lambda x, weight, bias, **more: ops.reduce(x, "sum", -1, **more),
    "GELU": lambda x, weight, bias, **more: ops.elementwise("gelu(x)", x=x, **more),
}


def prepared(device, function, *buffers):
    """The call, tuned unless there is no time for that, and with an output of its own."""
    tuner = new_tuner(device, SECONDS)
    out = function(*buffers, tuner=tuner, tune=SECONDS > 0)
    return device, functools.partial(function, *buffers, out=out, tuner=tuner)


def memory_bound(cuda, opencl):
    import torch

    peers = {
        "softmax": lambda x, weight, bias: x.softmax(-1),
        "layer norm": lambda x, weight, bias: torch.nn.functional.layer_norm(x, weight.shape, weight, bias),
        "transpose": lambda x, weight, bias: x.T.contiguous(),
        "sum": lambda x, weight, bias: x.sum(-1),
        "GELU": lambda x, weight, bias: torch.nn.functional.gelu(x),
    }
    ratios, shares, through_opencl = [], [], []
    for dtype, rows, width in SHAPES:
        tensors = [
            torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") for shape in ((rows, width), width, width)
        ]
        copy = device_timer(cuda, functools.partial(torch.empty_like(tensors[0]).copy_, tensors[0]))
        copies = [spoc.to_device(opencl, tensor.cpu().numpy()) for tensor in tensors] if dtype == "float32" else None
        for name, function in OURS.items():
            contenders = {"spoc": prepared(cuda, function, *map(spoc.from_dlpack, tensors))}
            contenders["PyTorch"] = cuda, functools.partial(peers[name], *tensors)
            contenders |= {"OpenCL": prepared(opencl, function, *copies)} if copies else {}
            ms = time_in_turn(
                contenders, peers[name](*(tensor.double() for tensor in tensors)), dtype, also={"copy": copy}
            )
            moved = tensors[0].nbytes * (1 if name == "sum" else 2)
            ratios.append(ms["PyTorch"] / ms["spoc"])
            shares.append(moved / ms["spoc"] / (2 * tensors[0].nbytes / ms["copy"]))
            detail = f"{moved / ms['spoc'] / 1e6:,.0f} GB/s, {shares[-1]:.0%} of a copy"
            if copies:
                through_opencl.append(ms["spoc"] / ms["OpenCL"])
                detail += f"; OpenCL {through_opencl[-1]:.2f}× CUDA"
            report(f"{name}, {dtype} {rows} × {width} / PyTorch", ratios[-1], at_least=0.97, detail=detail)
    report("Geometric mean / PyTorch", geometric_mean(ratios), at_least=1.4)
    report("Geometric mean / a copy's bandwidth", geometric_mean(shares), at_least=0.8)
    report(
        "OpenCL / CUDA, the lowest",
        min(through_opencl),
        at_least=0.9,
        detail=f"mean {geometric_mean(through_opencl):.2f}",
    )


def attention(cuda, shape, causal):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def peer(backend, *tensors):
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)

    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in "qkv"]
    exact = torch.cat([peer(SDPBackend.MATH, *(x[None].double() for x in item)) for item in zip(*tensors, strict=True)])
    contenders = {
        "spoc": prepared(cuda, functools.partial(ops.attention, causal=causal), *map(spoc.from_dlpack, tensors))
    }
    for name, backend in (("flash", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION)):
        contenders[name] = cuda, functools.partial(peer, backend, *tensors)
    ms = time_in_turn(contenders, exact, "bfloat16")
    speed = (2 if causal else 4) * tensors[0].numel() * shape[2] / ms["spoc"] / 1e9
    detail = f"{speed:.0f} TFLOP/s, {ms['cuDNN'] / ms['spoc']:.2f}× cuDNN"
    report(f"attention {shape}{', causal' * causal} / flash", ms["flash"] / ms["spoc"], at_least=1.2, detail=detail)


def convolution(cuda):
    import torch

    def peer(x, w):
        return torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    torch.backends.cudnn.benchmark = True
    x, w = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in ((32, 56, 56, 128), (128, 3, 3, 128)))
    run = prepared(cuda, functools.partial(ops.conv2d, padding=1), spoc.from_dlpack(x), spoc.from_dlpack(w))
    ms = time_in_turn({"spoc": run, "cuDNN": (cuda, lambda: peer(x, w))}, peer(x.double(), w.double()), "float16")
    detail = f"{2 * x.numel() * 9 * 128 / ms['spoc'] / 1e9:.0f} TFLOP/s"
    report("convolution 32 × 56 × 56 × 128 to 128 / cuDNN", ms["cuDNN"] / ms["spoc"], at_least=0.75, detail=detail)


def numpy_softmax(x, weight, bias):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def on_cpu(device):
    cases = {
        "softmax": (OURS["softmax"], numpy_softmax),
        "layer norm": (
            OURS["layer norm"],
            lambda x, w, b: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b,
        ),
        "tanh(x * w + b) * x": (
            lambda x, w, b, **more: ops.elementwise("tanh(x * w + b) * x", x=x, w=w, b=b, **more),
            lambda x, w, b: np.tanh(x * w + b) * x,
        ),
    }
    arrays = [np.random.default_rng().standard_normal(shape, np.float32) for shape in ((4096, 4096), 4096, 4096)]
    for name, (function, peer) in cases.items():
        _, run = prepared(device, function, *(spoc.to_device(device, array) for array in arrays))
        check(name, run().numpy(), peer(*(array.astype(np.float64) for array in arrays)), "float32")
        timers = {"spoc": lambda run=run: (run(), device.synchronize()), "NumPy": functools.partial(peer, *arrays)}
        ms = interleaved({who: host_timer(timed, 5) for who, timed in timers.items()}, 7)
        report(f"{name}, 4096 × 4096 / NumPy", ms["NumPy"] / ms["spoc"], at_least=2, detail=f"{ms['spoc']:.1f} ms")


if __name__ == "__main__":
    best = spoc.get_device()
    print(best.name, best.info.platform, best.info.driver)
    if best.backend == "cuda":
        memory_bound(best, spoc.get_device("opencl"))
        for size in ((4, 16, 4096, 128), (8, 16, 1024, 64)):
            attention(best, size, causal=False), attention(best, size, causal=True)
        convolution(best)
    else:
        on_cpu(best)
