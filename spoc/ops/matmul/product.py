"""A product as its kernels see it, whether it comes from `matmul` or from a convolution."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from attrs import frozen

from spoc.checking.tolerance import Tolerance
from spoc.compiler.plan import Slot
from spoc.ops.core.case import ROUNDING, Candidate, Case, ceil_div, round_up
from spoc.ops.core.kernel_target import KernelTarget
from spoc.ops.core.plan_builder import PlanBuilder, source_beside
from spoc.ops.core.tables import factor_for, table_beside
from spoc.tuning.records import Params

C, A, B, BIAS, ALPHA, BETA = map(Slot, range(6))
_ADDING_THREADS = 128
_MAX_PARTIAL_SUMS = 1 << 24


@frozen(kw_only=True)
class Epilogue:
    """What a kernel does to each sum before it stores it: scaling, adding the old output and a bias, activating."""

    is_scaled: bool = False
    adds: bool = False
    is_biased: bool = False
    activation: str = "none"

    @property
    def defines(self) -> dict[str, Any]:
        uses = {"SCALED": self.is_scaled, "ADDS": self.adds, "BIASED": self.is_biased}
        return {**uses, "ACTIVATE": f"activate_{self.activation}"}


PLAIN = Epilogue()


@frozen(kw_only=True)
class Windows:
    """The geometry of a convolution's windows, for blocks/window.h. Pairs are (y, x)."""

    images: int
    size: tuple[int, int]
    channels: int
    taps: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]

    @property
    def out_size(self) -> tuple[int, int]:
        axes = zip(self.size, self.taps, self.stride, self.padding, strict=True)
        height, width = ((size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in axes)
        return height, width

    @property
    def defines(self) -> dict[str, int]:
        names = "IN_HEIGHT IN_WIDTH OUT_HEIGHT OUT_WIDTH CHANNELS TAPS_X STRIDE_Y STRIDE_X PAD_Y PAD_X"
        values = (*self.size, *self.out_size, self.channels, self.taps[1], *self.stride, *self.padding)
        return dict(zip(names.split(), values, strict=True))


class Matrices(NamedTuple):
    """An operand as it lies in memory."""

    slot: Slot
    count: int  # type: ignore[assignment]
    rows: int
    columns: int
    pitch: int
    is_k_major: bool

    @property
    def stride(self) -> int:
        return self.rows * self.pitch if self.count > 1 else 0


@frozen(kw_only=True)
class Product(Case):
    """The base of the cases that are matrix products: the sizes, the operands' layout and the epilogue."""

    m: int
    n: int
    k: int
    batch: int = 1
    is_a_batched: bool = False
    is_b_batched: bool = False
    transpose_a: bool = False
    transpose_b: bool = False
    tf32: bool = False
    epilogue: Epilogue = PLAIN
    windows: Windows | None = None

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def reach(self) -> int:
        if (windows := self.windows) is None:
            stored = [(x.count, x.rows, x.columns) for x in (self.a, self.b)]
            stored += [(count, columns, rows) for count, rows, columns in stored if self.tf32]
        else:
            channels = round_up(windows.channels, 8)
            pixels = math.prod(size + 2 * pad for size, pad in zip(windows.size, windows.padding, strict=True))
            stored = [(windows.images + 1, pixels, channels), (1, self.n, math.prod(windows.taps) * channels)]
        # Rows may be filled up to whole chunks, and a kernel looks two tiles past the last at most.
        sizes = [*stored, (self.batch, self.m, self.n)]
        return max((count * rows + 512) * round_up(columns, 8) + 512 for count, rows, columns in sizes)

    @property
    def a(self) -> Matrices:
        rows, columns = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        return Matrices(A, self.batch if self.is_a_batched else 1, rows, columns, columns, not self.transpose_a)

    @property
    def b(self) -> Matrices:
        rows, columns = (self.n, self.k) if self.transpose_b else (self.k, self.n)
        return Matrices(B, self.batch if self.is_b_batched else 1, rows, columns, columns, self.transpose_b)

    @functools.cached_property
    def unaligned_bytes(self) -> int:
        """Of the operands whose rows tensor cores cannot load as they are."""
        odd = [x for x in (self.a, self.b) if x.columns * self.item_bytes % 16 and self.windows is None]
        return sum(x.count * x.rows * x.columns * self.item_bytes for x in odd)

    def blocks(self, params: Params) -> int:
        tiles = ceil_div(self.m, params["TILE_M"]) * ceil_div(self.n, params["TILE_N"])
        return int(self.batch * tiles * params.get("SPLIT_K", 1))

    def part_depth(self, params: Params) -> int:
        return int(round_up(ceil_div(self.k, params.get("SPLIT_K", 1)), params["TILE_K"]))

    def splits(self, target: KernelTarget, tile: Params) -> Iterator[int]:
        """Splitting k pays only while the tiles alone leave the device partly idle."""
        yield 1
        blocks = self.blocks(tile)
        units = target.info.compute_units
        filling = {units * waves // blocks for waves in (1, 2, 4)} | {units // (2 * blocks), 2}
        for parts in sorted(filling if blocks < units else ()):
            depth = self.part_depth({**tile, "SPLIT_K": max(parts, 1)})
            is_small = parts * self.batch * self.m * self.n <= _MAX_PARTIAL_SUMS
            if parts > 1 and depth >= 2 * tile["TILE_K"] and ceil_div(self.k, depth) == parts and is_small:
                yield parts
            elif parts > 2 and depth >= 4 * tile["TILE_K"] and is_small and ceil_div(self.k, depth) not in filling:
                filling.add(ceil_div(self.k, depth))  # fewer parts, of which none is empty
                yield ceil_div(self.k, depth)

    def suits(self, target: KernelTarget, params: Params) -> bool:
        tiles = (params["TILE_M"] * params.get("CLUSTER_M", 1), params["TILE_N"] * params.get("CLUSTER_N", 1))
        rests = self.m % tiles[0], self.n % tiles[1], self.k % params["TILE_K"]
        return target.switches.guards or not any(rests)

    def sum_tolerance(self) -> Tolerance:
        # A sum's error grows with the root of its length, as does the sum.
        summing = 8 * ROUNDING[self.real] * max(math.sqrt(self.k), 4)
        if self.item_bytes == 2 or self.tf32:  # tensor cores truncate, so their error does not cancel
            summing += self.k * 2**-24 + (2**-8 if self.tf32 else 0)
        return self.tolerance(math.sqrt(self.k) * summing, steps=0)


@functools.cache
def _table(kernel: str) -> dict[str, Any]:
    tables = table_beside(__file__)
    return {**tables["all"], **tables[kernel]}


def _roughly_largest(*times: float) -> float:
    return float(sum(time**4 for time in times) ** 0.25)


def estimate(kernel: str, case: Product, target: KernelTarget, params: dict[str, Any]) -> Candidate:
    """Nanoseconds, by the model that defaults.toml describes."""
    table = _table(kernel)
    units = target.info.compute_units
    tile_m, tile_n, parts = params["TILE_M"], params["TILE_N"], params.get("SPLIT_K", 1)
    down = params.get("CLUSTER_M", 1)
    across = params.get("CLUSTER_N", 1)
    size = case.item_bytes
    area = tile_m * tile_n
    waves = ceil_div(case.blocks({**params, "TILE_M": tile_m * down, "TILE_N": tile_n * across}) * down * across, units)
    multiplying = area * max(size, table["least_bytes"]) / table["multiply_rate"] * factor_for(table, params)
    fetched = min(tile_m, case.m) / across + tile_n / down
    fetching = size * (fetched / table["fetch_rate"] + (tile_m + tile_n) / table["share_rate"])
    fetching += table["half_panel_ns"] * tile_n * (tile_n % 64 > 0 and not case.transpose_b)
    waiting = (table["slice_ns"] + table["latency_ns"] / params.get("STAGES", 1)) / params["TILE_K"]
    waiting += table["sum_ns"] * params.get("ROWS", 0) * params.get("COLUMNS", 0)
    step = _roughly_largest(multiplying, fetching, waiting / min(waves, 1 + table["resident_area"] / area))
    working = waves * (min(case.part_depth(params), case.k) * step + area / table["store_rate"])
    moving = case.bytes_moved / (table["memory_rate"] * units) * (1 + table["short_row"] / tile_n)
    busy = _roughly_largest(working, moving) * factor_for(table, params, "overall")
    busy += table["cluster_ns"] * (down * across - 1)
    if repacked := case.unaligned_bytes * table["repacks"]:
        busy += table["split_ns"] + 2 * repacked / (table["copy_rate"] * units)
    adding = table["split_ns"] + parts * case.batch * case.m * case.n / table["split_rate"] if parts > 1 else 0
    return Candidate(table["start_ns"] + busy + adding, params, (tile_m, tile_n, parts))


class Launching:
    """The parts of a launch that all matmul kernels share: product.h's macros and arguments, and summing a split."""

    def __init__(self, builder: PlanBuilder, case: Product, params: Params, a: Matrices, b: Matrices) -> None:
        self._builder = builder
        self._case = case
        self._parts = params.get("SPLIT_K", 1)
        self._count = case.batch * case.m * case.n
        self.destination = builder.scratch(self._parts * self._count, case.real) if self._parts > 1 else C
        self.defines = {
            "SPLIT_K": 1,
            **params,
            "A_K_MAJOR": a.is_k_major,
            "B_K_MAJOR": b.is_k_major,
            "WINDOWS": case.windows is not None,
            **(case.windows.defines if case.windows else {}),
            **(PLAIN if self._parts > 1 else case.epilogue).defines,
        }
        sizes = case.m, case.n, case.k, 0 if case.windows else a.pitch, b.pitch, a.stride, b.stride
        self.args: tuple[Any, ...] = (self.destination, a.slot, b.slot, BIAS, *sizes, ALPHA, BETA)

    def finish(self) -> None:
        case = self._case
        threads = min(_ADDING_THREADS, self._builder.target.info.max_threads_per_block)
        if self._parts > 1:
            self._builder.launch(
                source_beside(__file__, "add_parts.cl"),
                "add_parts",
                {**case.epilogue.defines, "VECTOR_WIDTH": 1, "SPLIT_K": 1, "WINDOWS": 0},
                (C, self.destination, BIAS, self._count, case.m * case.n, case.n, self._parts, ALPHA, BETA),
                grid=ceil_div(self._count, threads),
                block=threads,
            )
