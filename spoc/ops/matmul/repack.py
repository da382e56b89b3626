"""Gives the tensor-core kernels operands that they can load, through repack.cu where the caller's will not do."""

import math

import attrs

from spoc.ops.core.case import ceil_div, round_up
from spoc.ops.core.plan_builder import PlanBuilder, source_beside
from spoc.ops.matmul.product import Matrices, Product

_THREADS = 256


def with_whole_chunks(case: Product) -> Product:
    """A chunk must not span two taps, so a convolution's channels are filled up."""
    if case.windows is None:
        return case
    windows = attrs.evolve(case.windows, channels=round_up(case.windows.channels, 16 // case.item_bytes))
    return attrs.evolve(case, windows=windows, k=math.prod(windows.taps) * windows.channels)


def loadable(builder: PlanBuilder, case: Product) -> tuple[Product, Matrices, Matrices]:
    chunk = 16 // case.item_bytes
    operands = [case.a, case.b]
    if (windows := case.windows) is not None:
        pixels = windows.images * math.prod(windows.size), case.n * math.prod(windows.taps)
        operands = [
            x._replace(rows=rows, columns=windows.channels, pitch=windows.channels)
            for x, rows in zip(operands, pixels, strict=True)
        ]
    # Only 16-bit operands can be transposed on their way into the tensor cores.
    turns = [case.tf32 and not x.is_k_major for x in operands]
    args: list[object] = []
    chunks = 0
    for position, (given, turn) in enumerate(zip(operands, turns, strict=True)):
        if not turn and builder.target.has_aligned_rows(case.item_bytes, given.columns, given.slot):
            args += [None, None, 0, 1, 1]
            continue
        rows, columns = (given.columns, given.rows) if turn else (given.rows, given.columns)
        pitch = round_up(columns, chunk)
        size = given.count * rows * pitch
        slot = builder.scratch(size, case.dtype)
        operands[position] = Matrices(slot, given.count, rows, columns, pitch, given.is_k_major or turn)
        args += [slot, given.slot, size // chunk, rows, columns]
        chunks += size // chunk
    if chunks:
        source = source_beside(__file__, "repack.cu")
        defines = {"TURN_A": turns[0], "TURN_B": turns[1]}
        builder.launch(source, "repack", defines, tuple(args), grid=ceil_div(chunks, _THREADS), block=_THREADS)
    a, b = operands
    if windows is not None:
        case = with_whole_chunks(case)
        a, b = case.a._replace(slot=a.slot), case.b._replace(slot=b.slot)
    return case, a, b
