"""The host's time for a call of an operation, beside PyTorch's. It needs PyTorch and an NVIDIA GPU.

Each call gets other tensors than the last. The shapes are small, so the device keeps up with the host.
"""

import functools
import itertools
import random
import statistics
import time

import torch
import torch.nn.functional as F
from common import interleaved, report

import spoc
import spoc.torch as st

ROUNDS, SETS = 21, 64


def new(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def host_timer(function, sets, readings, count):
    """Microseconds for a call."""
    turns = itertools.cycle(sets)

    def read():
        calls = list(itertools.islice(turns, count))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for args in calls:
            function(*args)
        readings.append((time.perf_counter() - start) / count * 1e6)
        return readings[-1]

    return read


def compare(what, ours, theirs, sets, at_most=None, convert=lambda tensor: tensor, calls=256):
    our_sets = [[convert(tensor) for tensor in args] for args in sets]
    for our_args, args in [*zip(our_sets, sets, strict=True)] * 2:
        result, exact = ours(*our_args), theirs(*args)
        result = torch.from_dlpack(result) if isinstance(result, spoc.Buffer) else result
        assert (result - exact).norm() <= 0.01 * exact.norm(), f"{what} is wrong"
    readings = {"spoc": [], "PyTorch": []}
    timers = {
        "spoc": host_timer(ours, our_sets, readings["spoc"], calls),
        "PyTorch": host_timer(theirs, sets, readings["PyTorch"], calls),
    }
    us = interleaved(timers, ROUNDS)
    ratios = [one / other for one, other in zip(*readings.values(), strict=True)]
    spread = f"rounds {min(ratios):.2f} to {max(ratios):.2f}, mean {statistics.mean(ratios):.2f}"
    report(
        what,
        us["spoc"] / us["PyTorch"],
        at_most=at_most,
        detail=f"{us['spoc']:.1f} and {us['PyTorch']:.1f} µs; {spread}",
    )


def sets_of(*shapes, dtype=torch.bfloat16):
    return [[new(*shape, dtype=dtype) for shape in shapes] for _ in range(SETS)]


def first_calls(what, function, arguments, sizes):
    """Each size is new. Its first call is timed, and then a repeat with other tensors."""
    first, repeat = [], []
    for size in sizes:
        for readings in (first, repeat):
            args = arguments(size)
            torch.cuda.synchronize()
            start = time.perf_counter()
            function(*args)
            readings.append((time.perf_counter() - start) * 1e6)
    us, usual = statistics.median(first), statistics.median(repeat)
    planned = [each / 1000 for each in first if each > 10 * us]
    detail = f"{us:.1f} and {usual:.1f} µs; {len(planned)} of {len(first)} took the long way"
    detail += f", in a median of {statistics.median(planned):.1f} ms" if planned else ""
    report(f"a new size, against a repeat: {what}", us / usual, at_most=3, detail=detail)


def new_sizes():
    sizes = random.Random(0).sample(range(1, 4097), 256)
    weight, gain, q = new(256, 256), new(1024), new(1, 16, 1, 128)
    caches = itertools.cycle([[new(1, 4, max(sizes), 128) for _ in "kv"] for _ in range(7)])
    for what, (function, arguments) in {
        "matmul": (st.matmul, lambda m: (new(m, 256), weight.T)),
        "softmax": (st.softmax, lambda rows: (new(rows, 1024),)),
        "rms_norm": (st.rms_norm, lambda rows: (new(rows, 1024), gain)),
        "decoding": (st.attention, lambda keys: (q, *(each[:, :, :keys] for each in next(caches)))),
        "causal attention": (st.attention, lambda length: (*(new(1, 4, length, 128) for _ in "qkv"), True)),
        "elementwise": (gated, lambda rows: new(rows, 512).chunk(2, 1)),
        "reduce": (st.reduce, lambda rows: (new(rows, 256), "sum", 1)),
        "transpose": (st.transpose, lambda rows: (new(rows, 256),)),
    }.items():
        first_calls(what, function, arguments, sizes)


def gated(gate, up):
    return st.elementwise("silu(gate) * up", gate=gate, up=up)


def softmax(x):
    return torch.softmax(x, -1)


def their_norm(x, weight, bias=None):
    return F.layer_norm(x, weight.shape, weight, bias)


def main():
    device = spoc.get_device("cuda")
    square, rows, weight = sets_of((256, 256), (256, 256)), (64, 1024), new(256, 256)
    print(device.name)
    torch.set_grad_enabled(False)
    for what, sets in {
        "spoc.torch.matmul": square,
        "  at 1024³, which needs tensor maps": sets_of((1024, 1024), (1024, 1024)),
        "  in float32": sets_of((64, 64), (64, 64), dtype=torch.float32),
        "  with weight.T": [(a, b.T) for a, b in square],
        "  with k split": sets_of((16, 4096), (4096, 256)),
        "  with 256 sizes in turn": [(new(m, 256), weight) for m in range(65, 321)],
    }.items():
        compare(what, st.matmul, torch.matmul, sets, 1.25)
    compare("spoc.torch.softmax", st.softmax, softmax, sets_of(rows), 2)
    compare("spoc.torch.layer_norm", st.layer_norm, their_norm, sets_of(rows, (1024,), (1024,)), 2)
    compare("spoc.torch.attention", st.attention, F.scaled_dot_product_attention, sets_of(*[(1, 4, 128, 64)] * 3), 2)
    compare("spoc.torch.elementwise", gated, lambda gate, up: F.silu(gate) * up, sets_of(rows, rows))
    as_buffer = functools.partial(spoc.to_device, device)
    compare("spoc.ops.matmul on buffers", spoc.ops.matmul, torch.matmul, square, 1.1, as_buffer)
    compare("spoc.ops.matmul on tensors", spoc.ops.matmul, torch.matmul, square)
    with torch.cuda.stream(torch.cuda.Stream()):
        compare("spoc.torch.matmul on a side stream", st.matmul, torch.matmul, square, 1.25)
    with torch.enable_grad():
        trained = [(a, b.detach().requires_grad_()) for a, b in square]
        compare("spoc.torch.matmul with a gradient", st.matmul, torch.matmul, trained)


if __name__ == "__main__":
    main()
    new_sizes()
