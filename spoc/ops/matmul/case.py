"""One matrix product to be computed, and what each of its kernel families provides."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from attrs import frozen

from spoc.compiler.plan import Plan, Slot
from spoc.compiler.source import Source, read_source
from spoc.protocol import DeviceInfo

Params = Mapping[str, Any]

C, A, B = Slot(0), Slot(1), Slot(2)
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@frozen(cache_hash=True)
class Case:
    m: int
    n: int
    k: int
    dtype: str

    @property
    def real(self) -> str:
        """The type of the arithmetic."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def defines(self) -> dict[str, Any]:
        return {self.dtype.upper(): 1}

    def index_bits(self) -> int:
        # Kernels index a little past the edges, by a tile at most.
        m, n, k = (size + 512 for size in (self.m, self.n, self.k))
        return 32 if max(m * n, m * k, k * n) < 2**31 else 64

    def tiles(self, params: Params) -> int:
        return ceil_div(self.m, params["TILE_M"]) * ceil_div(self.n, params["TILE_N"])


class Family(Protocol):
    """A module with one kind of kernel: its search space, its likely winners, and how it is launched."""

    def choices(self, case: Case, info: DeviceInfo) -> dict[str, Sequence[int]]: ...
    def is_valid(self, case: Case, info: DeviceInfo, params: Params) -> bool: ...

    def favourites(self, case: Case, info: DeviceInfo) -> list[dict[str, int]]:
        """The most promising first. The first valid one is the default."""

    def plan(self, case: Case, params: Params, offsets: tuple[int, int, int]) -> Plan:
        """`offsets` are the byte offsets of C, A and B from an aligned address."""

    def vector_width(self, case: Case, params: Params) -> int: ...
    def unroll_factor(self, params: Params) -> int: ...


@functools.cache
def kernel_source(file_name: str) -> Source:
    return read_source(Path(__file__).with_name(file_name), "")


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def not_far_past(size: int, tiles: Sequence[int]) -> list[int]:
    """The tiles up to the first that covers `size`. Larger ones only add idle work."""
    return [tile for index, tile in enumerate(tiles) if index == 0 or tiles[index - 1] < size]


def by_filled_time(case: Case, info: DeviceInfo, speed: Mapping[tuple[int, int], float]) -> Callable[[Params], float]:
    """Estimates a tiling's time from its speed on a full device, and the waves of blocks that it needs."""

    def estimate(params: Params) -> float:
        tile = params["TILE_M"], params["TILE_N"]
        return float(ceil_div(case.tiles(params), info.compute_units) * tile[0] * tile[1] / speed[tile])

    return estimate
