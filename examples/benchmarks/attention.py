"""Untuned attention against PyTorch's default `scaled_dot_product_attention`, on an NVIDIA GPU.

python examples/benchmarks/attention.py [decoding] [random] [queries] [chunks] [causal] [prompts] [widths] [float32]
"""

import argparse
import functools
import itertools
import random
from typing import NamedTuple

import torch
from common import interleaved, report
from interleaving import check, device_timer, geometric_mean
from torch.nn.attention.bias import causal_lower_right

import spoc

MAX_CACHE_BYTES = 4.3e9
# Real models' heads, heads for keys, and width.
HEADS = [(32, 8, 128), (32, 32, 128), (16, 4, 128), (64, 8, 128), (28, 4, 128), (40, 40, 128), (8, 1, 128)]
HEADS += [(12, 12, 64), (32, 8, 64), (14, 2, 64), (32, 32, 80), (32, 32, 96), (16, 8, 256)]


class Shape(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    length: int
    keys: int
    width: int = 128
    causal: bool | str = False
    dtype: str = "bfloat16"


def prompt(batch, heads, length, width, causal=True, dtype="bfloat16"):
    return Shape(batch, heads, heads, length, length, width, causal, dtype)


def random_decoding(rng):
    """Batches of 1 to 64 and 1k to 32k keys, drawn evenly in their logarithms."""
    while True:
        heads, key_heads, width = rng.choice(HEADS)
        batch, keys = round(2 ** rng.uniform(0, 6)), round(2 ** rng.uniform(10, 15))
        if 4 * width * batch * key_heads * keys <= MAX_CACHE_BYTES:
            yield Shape(batch, heads, key_heads, 1, keys, width)


# Each group's shapes, and its targets for the mean and the lowest ratio.
GROUPS = {
    "decoding": (
        [
            Shape(batch, heads, key_heads, 1, keys)
            for (heads, key_heads), batch, keys in itertools.product(
                [(32, 8), (32, 32), (16, 4)], (1, 4, 16, 64), (1024, 4096, 32768)
            )
            if 512 * batch * key_heads * keys <= MAX_CACHE_BYTES
        ],
        (1.0, 0.85),
    ),
    "random": (list(itertools.islice(random_decoding(random.Random(0)), 120)), (1.0, 0.85)),
    "queries": (
        [
            Shape(batch, heads, key_heads, length, keys, width, causal)
            for (heads, key_heads, length, width, causal), (batch, keys) in itertools.product(
                [
                    (28, 4, 1, 128, False),
                    (32, 1, 1, 64, False),
                    (8, 4, 1, 256, False),
                    (32, 32, 2, 96, "end"),
                    (32, 8, 4, 128, False),
                    (24, 8, 7, 80, "end"),
                    (64, 8, 16, 128, False),
                ],
                [(1, 1501), (3, 20011), (23, 3001)],
            )
        ],
        (1.0, 0.85),
    ),
    "chunks": (
        [
            Shape(batch, heads, key_heads, length, keys, width, causal)
            for (heads, key_heads, width, causal), (batch, length, keys) in itertools.product(
                [(32, 8, 128, "end"), (28, 4, 128, False), (16, 16, 64, False), (32, 4, 96, "end")],
                [(1, 24, 30011), (5, 45, 2500), (1, 130, 9000), (2, 400, 6000)],
            )
        ],
        (1.0, 0.85),
    ),
    "causal": (
        [
            prompt(*sizes, 64)
            for sizes in [(8, 16, 1024), (4, 16, 4096), (16, 12, 512), (2, 32, 2048), (4, 12, 1500), (1, 32, 8192)]
        ],
        (0.97, None),
    ),
    "prompts": (
        [Shape(1, 16, 4, length, length, causal=True) for length in (7, 40, 128, 333, 512, 1024, 1700, 2048, 4096)]
        + [prompt(4, 16, 4096, 128, causal) for causal in (False, True)],
        (None, None),
    ),
    "widths": (
        [prompt(4, 16, 2048, width, causal) for width in (64, 80, 96, 256) for causal in (False, True)],
        (None, None),
    ),
    "float32": (
        [
            prompt(*sizes, causal, "float32")
            for sizes in [(8, 16, 1024, 64), (2, 16, 2048, 128), (1, 8, 512, 64), (2, 8, 1000, 256)]
            for causal in (False, True)
        ],
        (0.8, None),
    ),
}


def last_head_exactly(shape, q, k, v):
    scores = q[-1, -1].double() @ k[-1, -1].double().T * shape.width**-0.5
    if shape.causal:
        seen = torch.ones_like(scores, dtype=torch.bool).tril(shape.keys - shape.length if shape.causal == "end" else 0)
        scores.masked_fill_(~seen, -torch.inf)
    return scores.softmax(-1) @ v[-1, -1].double()


def microseconds(device, shape, rounds):
    """spoc's median time and PyTorch's, with a cold cache."""
    q, k, v = (
        torch.randn(shape.batch, *sizes, shape.width, dtype=getattr(torch, shape.dtype), device="cuda")
        for sizes in [(shape.heads, shape.length), *[(shape.key_heads, shape.keys)] * 2]
    )
    options = {"is_causal": shape.causal is True, "enable_gqa": shape.heads > shape.key_heads}
    if shape.causal == "end":
        options["attn_mask"] = causal_lower_right(shape.length, shape.keys)
    contenders = {
        "spoc": functools.partial(spoc.torch.attention, q, k, v, shape.causal),
        "PyTorch": functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, **options),
    }
    exact = last_head_exactly(shape, q, k, v)
    for name, run in contenders.items():
        check(name, run()[-1, -1].double(), exact, shape.dtype)
    ms = interleaved({name: device_timer(device, run) for name, run in contenders.items()}, rounds)
    return 1000 * ms["spoc"], 1000 * ms["PyTorch"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    device = spoc.get_device("cuda")
    print(f"{device.info.name}. Shapes are {', '.join(Shape._fields)}.")
    for group in arguments.groups or GROUPS:
        (shapes, (mean, lowest)), ratios = GROUPS[group], []
        for shape in shapes:
            ours, theirs = microseconds(device, shape, arguments.rounds)
            ratios.append(theirs / ours)
            print(f"  {' '.join(map(str, shape)):<46} {ours:8.1f} µs {theirs:8.1f} µs {ratios[-1]:6.2f}×", flush=True)
        report(f"{group} / PyTorch, mean", geometric_mean(ratios), at_least=mean)
        report(f"{group} / PyTorch, lowest", min(ratios), at_least=lowest)


if __name__ == "__main__":
    main()
