"""A product as its kernels see it, whether it comes from `matmul` or from a convolution."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from attrs import frozen

from spoc.checking.tolerance import Tolerance
from spoc.compiler.plan import Slot
from spoc.errors import LaunchError
from spoc.ops.core.case import ROUNDING, Candidate, Case, ceil_div, round_up
from spoc.ops.core.kernel_target import KernelTarget
from spoc.ops.core.plan_builder import PlanBuilder, source_beside
from spoc.ops.core.tables import factor_for, table_beside
from spoc.tuning.records import Params

C, A, B, BIAS, ALPHA, BETA = map(Slot, range(6))
MAX_DIVIDED = 1 << 21
"""reciprocal.cuh divides exactly below this."""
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


class Strides(NamedTuple):
    """In elements: along a batch's two axes, and from row to row. A convolution's rows are its pixels, or its taps."""

    outer: int
    inner: int
    pitch: int


class Matrices(NamedTuple):
    """An operand as it lies in memory."""

    slot: Slot
    counts: tuple[int, int]
    """Along the batch's two axes."""
    rows: int
    columns: int
    is_k_major: bool
    given: Strides | None = None
    """None if it is contiguous."""

    @property
    def strides(self) -> Strides:
        """An axis of the batch along which one matrix serves all has a stride of 0."""
        size = self.rows * self.columns
        outer, inner, pitch = self.given or (self.counts[1] * size, size, self.columns)
        return Strides(outer if self.counts[0] > 1 else 0, inner if self.counts[1] > 1 else 0, pitch)

    @property
    def lengths(self) -> tuple[int, ...]:
        """What the width of a vector that loads it must divide."""
        return self.columns, *self.strides

    @property
    def shape(self) -> tuple[int, int, int]:
        return math.prod(self.counts), self.rows, self.columns

    @property
    def reach(self) -> int:
        """Its rows may be filled up to whole chunks, and a kernel looks two tiles past the last at most."""
        count, rows, columns = self.shape
        packed = (count * rows + 512) * round_up(columns, 8)
        ends = (self.counts[0] - 1, self.counts[1] - 1, rows + 512)
        return max(packed, sum(map(operator.mul, ends, self.strides)) + columns) + 512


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
    # The label and tuning leave these out, so each candidate must run with any.
    a_strides: Strides | None = None
    b_strides: Strides | None = None
    outer_batch: int = 1
    """The size of the first of the batch's two axes."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def reach(self) -> int:
        arrays = [*self.operands, Matrices(C, (1, self.batch), self.m, self.n, False)]
        if (windows := self.windows) is not None:
            height, width = (size + 2 * pad for size, pad in zip(windows.size, windows.padding, strict=True))
            arrays[0] = arrays[0]._replace(counts=(windows.images + 1, height), rows=width)
            arrays.append(self.b._replace(columns=math.prod(windows.taps) * round_up(windows.channels, 8)))
        elif self.tf32:
            arrays += [x._replace(rows=x.columns, columns=x.rows, given=None) for x in self.operands]
        return max(x.reach for x in arrays)

    @property
    def a(self) -> Matrices:
        return self._matrices(A, self.m, not self.transpose_a, self.is_a_batched, self.a_strides)

    @property
    def b(self) -> Matrices:
        return self._matrices(B, self.n, self.transpose_b, self.is_b_batched, self.b_strides)

    def _matrices(self, slot: Slot, size: int, is_k_major: bool, is_batched: bool, given: Strides | None) -> Matrices:
        counts = (self.outer_batch, self.batch // self.outer_batch) if is_batched else (1, 1)
        if self.windows is not None:
            given = None
        elif given is not None:
            counts = counts[0] if given.outer else 1, counts[1] if given.inner else 1
        rows, columns = (size, self.k) if is_k_major else (self.k, size)
        return Matrices(slot, counts, rows, columns, is_k_major, given)

    @property
    def operands(self) -> tuple[Matrices, Matrices]:
        """A and B, or a convolution's images and filters as matrices whose columns are the channels."""
        if (windows := self.windows) is None:
            return self.a, self.b
        (height, width), (taps_y, taps_x) = windows.size, windows.taps
        images = Matrices(A, (windows.images, height), width, windows.channels, True, self.a_strides)
        return images, Matrices(B, (self.n, taps_y), taps_x, windows.channels, True, self.b_strides)

    @functools.cached_property
    def unaligned_bytes(self) -> int:
        """Of the operands whose rows tensor cores cannot load as they are."""
        odd = [x for x in (self.a, self.b) if x.columns * self.item_bytes % 16 and self.windows is None]
        return sum(math.prod(x.shape) * self.item_bytes for x in odd)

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
def figures_of(kernel: str) -> dict[str, Any]:
    tables = table_beside(__file__)
    return {**tables["all"], **tables[kernel]}


def _roughly_largest(*times: float) -> float:
    return float(sum(time**4 for time in times) ** 0.25)


def repacking_ns(table: dict[str, Any], case: Product, target: KernelTarget) -> float:
    repacked = case.unaligned_bytes * table["repacks"]
    return float(repacked and table["launch_ns"] + 2 * repacked / (table["copy_rate"] * target.info.compute_units))


def estimate(kernel: str, case: Product, target: KernelTarget, params: dict[str, Any]) -> Candidate:
    """Nanoseconds, by the model that defaults.toml describes."""
    table = figures_of(kernel)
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
    busy += repacking_ns(table, case, target)
    adding = table["split_ns"] + parts * case.batch * case.m * case.n / table["split_rate"] if parts > 1 else 0
    return Candidate(table["start_ns"] + busy + adding, params, (tile_m, tile_n, parts))


def reciprocals(*divisors: int) -> list[int]:
    return [ceil_div(1 << 42, divisor) for divisor in divisors]


def is_strided(x: Matrices) -> bool:
    return x.strides != x._replace(given=None).strides


def has_taps_apart(filters: Matrices) -> bool:
    """Whether each filter is more than one run of elements."""
    return filters.strides[1:] != filters._replace(given=None).strides[1:]


class Launching:
    """The parts of a launch that all matmul kernels share: product.h's macros and arguments, and summing a split."""

    def __init__(self, builder: PlanBuilder, case: Product, params: Params, a: Matrices, b: Matrices) -> None:
        self._builder = builder
        self._case = case
        self._parts = params.get("SPLIT_K", 1)
        if ceil_div(case.k, params["TILE_K"]) < self._parts:  # another size's candidate
            raise LaunchError(
                f"A sum of {case.k} terms is too short for {self._parts} parts. Tune this size by itself."
            )
        self._count = case.batch * case.m * case.n
        self.destination = builder.scratch(self._parts * self._count, case.real) if self._parts > 1 else C
        self.defines = {
            "SPLIT_K": 1,
            **params,
            "A_K_MAJOR": a.is_k_major,
            "B_K_MAJOR": b.is_k_major,
            "WINDOWS": case.windows is not None,
            **(case.windows.defines if case.windows else {}),
            **({"IMAGES_STRIDED": is_strided(a), "FILTERS_STRIDED": has_taps_apart(b)} if case.windows else {}),
            **(PLAIN if self._parts > 1 else case.epilogue).defines,
        }
        sizes = case.m, case.n, case.k, case.batch // case.outer_batch, *a.strides, *b.strides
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
