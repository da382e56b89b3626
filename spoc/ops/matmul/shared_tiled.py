"""The space and the launch of shared_tiled.cl, for GPUs on any backend."""

from collections.abc import Sequence

from spoc.compiler.plan import Launch, Plan
from spoc.ops.matmul.case import (
    ITEM_BYTES,
    A,
    B,
    C,
    Case,
    Params,
    by_filled_time,
    kernel_source,
    not_far_past,
)
from spoc.protocol import DeviceInfo

_MOST_STATIC_SHARED = 48 * 1024
# TILE_M, TILE_N, TILE_K, ROWS, COLUMNS; and speed on a full device, relative to the best (measured on an H200).
_FAVOURITES = {
    (128, 128, 16, 8, 16): 1.0,
    (128, 128, 8, 8, 8): 1.0,
    (128, 64, 16, 8, 8): 0.93,
    (64, 128, 16, 8, 8): 0.89,
    (64, 64, 16, 4, 4): 0.77,
    (32, 64, 16, 4, 4): 0.75,
    (64, 32, 16, 4, 4): 0.73,
    (32, 32, 16, 4, 4): 0.68,
    (16, 32, 16, 4, 4): 0.6,
    (32, 16, 16, 4, 4): 0.53,
    (16, 16, 16, 4, 4): 0.3,
}


def _threads(params: Params) -> int:
    return int(params["TILE_M"] // params["ROWS"] * (params["TILE_N"] // params["COLUMNS"]))


def choices(case: Case, info: DeviceInfo) -> dict[str, Sequence[int]]:
    return {
        "TILE_M": not_far_past(case.m, (16, 32, 64, 128, 256)),
        "TILE_N": not_far_past(case.n, (16, 32, 64, 128, 256)),
        "TILE_K": (8, 16, 32),
        "ROWS": (4, 8, 16),
        "COLUMNS": (4, 8, 16),
    }


def is_valid(case: Case, info: DeviceInfo, params: Params) -> bool:
    threads, real_bytes = _threads(params), ITEM_BYTES[case.real]
    shared = 2 * params["TILE_K"] * (params["TILE_M"] + 4 + params["TILE_N"]) * real_bytes
    fetched = params["TILE_K"] * (params["TILE_M"] + params["TILE_N"]) // threads
    return bool(
        max(16, params["TILE_N"] // 4) <= threads <= min(512, info.max_threads_per_block)
        and shared <= min(_MOST_STATIC_SHARED, info.max_shared_bytes)
        # Past these, registers spill.
        and params["ROWS"] * params["COLUMNS"] * real_bytes <= (512 if threads <= 256 else 256)
        and fetched <= 32
    )


def favourites(case: Case, info: DeviceInfo) -> list[dict[str, int]]:
    tilings = [dict(zip(choices(case, info), values, strict=True)) for values in _FAVOURITES]
    return sorted(tilings, key=by_filled_time(case, info, {v[:2]: speed for v, speed in _FAVOURITES.items()}))


def plan(case: Case, params: Params, offsets: tuple[int, int, int]) -> Plan:
    quad_bytes = 4 * ITEM_BYTES[case.dtype]
    is_aligned = vector_width(case, params) == 4 and not any(offset % quad_bytes for offset in offsets)
    launch = Launch(
        source=kernel_source("shared_tiled.cl"),
        name="multiply",
        defines={
            **case.defines,
            **params,
            "ALIGNED": is_aligned,
            "INDEX": "int" if case.index_bits() == 32 else "long",
        },
        args=(C, A, B, case.m, case.n, case.k),
        grid=case.tiles(params),
        block=_threads(params),
    )
    return Plan((launch,))


def vector_width(case: Case, params: Params) -> int:
    return 4 if case.n % 4 == case.k % 4 == 0 else 1


def unroll_factor(params: Params) -> int:
    return int(params["TILE_K"])
