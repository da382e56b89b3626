"""The spaces and the launches of the three attention kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from spoc.compiler.plan import Slot, TensorMap
from spoc.ops.core.case import ITEM_BYTES, Candidate, ceil_div, not_far_past, round_up
from spoc.ops.core.kernel_target import KernelTarget
from spoc.ops.core.plan_builder import PlanBuilder, Traits, source_beside
from spoc.ops.core.tables import factor_for, table_beside
from spoc.protocol import TensorLayout
from spoc.tuning.records import Params

if TYPE_CHECKING:
    from spoc.ops.attention import Attention

OUT, Q, K, V, SCALE = map(Slot, range(5))


def _tiles(case: Attention, target: KernelTarget, queries: list[int], keys: Iterable[int]) -> Iterator[dict[str, int]]:
    for tile_q, tile_k in itertools.product(not_far_past(case.length, queries), not_far_past(case.keys, [*keys])):
        if target.switches.guards or case.length % tile_q == case.keys % tile_k == 0:
            yield {"TILE_Q": tile_q, "TILE_K": tile_k}


def _items(case: Attention, params: Params) -> int:
    return case.batch * case.heads * ceil_div(case.length, params["TILE_Q"])


def _estimate(kernel: str, case: Attention, target: KernelTarget, params: dict[str, int]) -> Candidate:
    table = table_beside(__file__)[kernel]
    waves = ceil_div(_items(case, params), target.info.compute_units)
    keys = round_up(case.keys, params["TILE_K"]) + case.causal * params["TILE_Q"] + table["start_keys"]
    cost = waves * params["TILE_Q"] * keys * factor_for(table, params) / table["speed"]
    # Causal tiles differ in length, and only the hardware's scheduler evens that out.
    is_uneven = case.causal and params.get("PERSISTENT")
    return Candidate(cost * (1.2 if is_uneven else 1), params, (params["TILE_Q"], params["TILE_K"]))


def _launch(
    builder: PlanBuilder, case: Attention, params: Params, file: str, width: int, *more: Any, **sizes: int
) -> None:
    is_aligned = builder.target.has_aligned_rows(case.item_bytes, case.width, OUT)
    defines = {name: value for name, value in params.items() if name != "PERSISTENT"}
    builder.launch(
        source_beside(__file__, file),
        "attend",
        defines | {"WIDTH": case.width, "CAUSAL": case.causal, "VECTOR_WIDTH": width, "ALIGNED": is_aligned},
        (OUT, Q, K, V, SCALE, case.length, case.keys, case.heads // case.key_heads, *more),
        traits=Traits(use_shared_memory=True, unroll_factor=params.get("KEYS") or params["TILE_K"], vector_width=width),
        **{"grid": _items(case, params), **sizes},
    )


class Portable:
    """The `KernelVariant` of portable.cl, which runs on any device."""

    def candidates(self, case: Attention, target: KernelTarget) -> Iterator[Candidate]:
        real_bytes = ITEM_BYTES[case.real]
        queries = [target.simd_width(real_bytes)] if target.is_cpu else [32, 64, 128]
        # On a GPU, a query and a part of its output must fit in registers.
        parts = (1,) if target.is_cpu else (2, 4) if case.width * real_bytes > 256 else (1, 2)
        for tile, keys, part in itertools.product(_tiles(case, target, queries, (16, 32, 64)), (4, 8, 16), parts):
            fits = 2 * tile["TILE_K"] * case.width * real_bytes <= target.static_shared_bytes
            if fits and (target.is_cpu or tile["TILE_Q"] * part <= min(256, target.info.max_threads_per_block)):
                kernel = "portable_cpu" if target.is_cpu else "portable_gpu"
                yield _estimate(kernel, case, target, tile | {"KEYS": keys, "PARTS": part})

    def launch(self, builder: PlanBuilder, case: Attention, params: Params) -> None:
        width = builder.target.pack_width(case.item_bytes, [case.width], (K, V))
        threads = 1 if builder.target.is_cpu else params["TILE_Q"] * params["PARTS"]
        _launch(builder, case, params, "portable.cl", width, block=threads)


class TensorCore:
    """The `KernelVariant` of tensor_core.cu, for GPUs with tensor cores."""

    def _shared_bytes(self, case: Attention, params: Params) -> int:
        return int((params["TILE_Q"] + 2 * params["TILE_K"]) * case.width * case.item_bytes)

    def candidates(self, case: Attention, target: KernelTarget) -> Iterator[Candidate]:
        for tile in _tiles(case, target, [16, 32, 64, 128], (32, 64, 128)):
            registers = case.width * (4 + case.item_bytes) // 8 + tile["TILE_K"] // 2
            if registers <= 168 and self._shared_bytes(case, tile) <= target.info.max_shared_bytes:
                yield _estimate("tensor_core", case, target, tile)

    def launch(self, builder: PlanBuilder, case: Attention, params: Params) -> None:
        sizes = {"block": 2 * params["TILE_Q"], "shared_bytes": self._shared_bytes(case, params)}
        _launch(builder, case, params, "tensor_core.cu", 16 // case.item_bytes, **sizes)


class Hopper:
    """The `KernelVariant` of hopper.cu, which uses WGMMA and TMA."""

    def _shared_bytes(self, case: Attention, params: Params) -> int:
        rows = 2 * params["TILE_Q"] + 2 * params["STAGES"] * params["TILE_K"]
        return int(rows * case.width * case.item_bytes + 16 + 32 * params["STAGES"])

    def candidates(self, case: Attention, target: KernelTarget) -> Iterator[Candidate]:
        for tile in _tiles(case, target, [64, 128, 192], (64, 96, 128, 160, 192)):
            registers = case.width // 2 + 3 * tile["TILE_K"] // 4  # sums, scores and weights
            for stages, turns, persistent in itertools.product((2, 3), (1, 0), (1, 0)):
                params = tile | {"STAGES": stages, "TURNS": turns, "PERSISTENT": persistent}
                if (
                    registers <= (128 if tile["TILE_Q"] == 192 else 184)
                    and self._shared_bytes(case, params) <= target.info.max_shared_bytes
                    and (tile["TILE_Q"] > 64 or not turns)
                ):
                    yield _estimate("hopper", case, target, params)

    def _map(self, case: Attention, slot: Slot, rows: int) -> TensorMap:
        batch, heads, length, width = case.shapes[slot.index]
        strides = width * case.item_bytes, length * width * case.item_bytes
        shape = (width, length, batch * heads)
        box = (min(width, 64), rows, 1)
        return TensorMap(slot, TensorLayout(dtype=case.dtype, shape=shape, byte_strides=strides, box=box))

    def launch(self, builder: PlanBuilder, case: Attention, params: Params) -> None:
        items = _items(case, params)
        maps = [self._map(case, slot, params["TILE_Q" if slot == Q else "TILE_K"]) for slot in (Q, K, V)]
        waves = ceil_div(items, builder.target.info.compute_units) if params["PERSISTENT"] else 1
        sizes = {"grid": ceil_div(items, waves), "block": 2 * params["TILE_Q"] + 128}
        _launch(
            builder, case, params, "hopper.cu", 8, items, *maps, shared_bytes=self._shared_bytes(case, params), **sizes
        )
