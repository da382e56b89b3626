"""The space and the launches of tensor_core.cu, for 16-bit types."""

from collections.abc import Sequence

from spoc.compiler.plan import Launch, Plan, Slot
from spoc.ops.matmul.case import A, B, C, Case, Params, by_filled_time, ceil_div, kernel_source, not_far_past
from spoc.protocol import DeviceInfo

_CHUNK = 8
_PAD_THREADS = 256
# TILE_M, TILE_N, TILE_K, WARPS_M, WARPS_N, STAGES; and relative speed on a full device (measured on an H200).
_FAVOURITES = {
    (128, 256, 32, 2, 4, 4): 1.0,
    (256, 128, 32, 4, 2, 3): 1.0,
    (128, 128, 32, 2, 2, 4): 0.91,
    (128, 64, 64, 2, 2, 3): 0.79,
    (64, 128, 64, 2, 2, 3): 0.76,
    (64, 64, 64, 2, 2, 4): 0.6,
    (32, 64, 64, 2, 2, 4): 0.4,
    (64, 32, 64, 2, 2, 4): 0.4,
    (32, 32, 64, 2, 2, 4): 0.33,
    (16, 64, 64, 1, 4, 4): 0.28,
    (16, 32, 64, 1, 2, 4): 0.22,
}


def _threads(params: Params) -> int:
    return int(32 * params["WARPS_M"] * params["WARPS_N"])


def _shared_bytes(params: Params) -> int:
    stages = params["STAGES"] * params["TILE_K"] * (params["TILE_M"] + params["TILE_N"])
    return int(2 * max(stages, params["TILE_M"] * params["TILE_N"]))


def choices(case: Case, info: DeviceInfo) -> dict[str, Sequence[int]]:
    return {
        "TILE_M": not_far_past(case.m, (16, 32, 64, 128, 256)),
        "TILE_N": not_far_past(case.n, (32, 64, 128, 256)),
        "TILE_K": (32, 64, 128),
        "WARPS_M": (1, 2, 4),
        "WARPS_N": (1, 2, 4),
        "STAGES": (3, 4, 5, 6),
    }


def is_valid(case: Case, info: DeviceInfo, params: Params) -> bool:
    warp_m, warp_n = params["TILE_M"] // params["WARPS_M"], params["TILE_N"] // params["WARPS_N"]
    threads = _threads(params)
    copies = params["TILE_K"] * (params["TILE_M"] + params["TILE_N"]) // (_CHUNK * threads)
    return bool(
        min(warp_m, warp_n) >= 16
        and _shared_bytes(params) <= info.max_shared_bytes
        # Past these, registers spill.
        and max(warp_m, warp_n) <= 64
        and warp_m * warp_n <= (4096 if threads <= 256 else 2048)
        and copies <= 16
    )


def favourites(case: Case, info: DeviceInfo) -> list[dict[str, int]]:
    tilings = [dict(zip(choices(case, info), values, strict=True)) for values in _FAVOURITES]
    return sorted(tilings, key=by_filled_time(case, info, {v[:2]: speed for v, speed in _FAVOURITES.items()}))


def plan(case: Case, params: Params, offsets: tuple[int, int, int]) -> Plan:
    m, n, k = case.m, case.n, case.k
    source = kernel_source("tensor_core.cu")
    index = {"INDEX": "int" if case.index_bits() == 32 else "long long"}
    steps: list[Launch] = []
    scratch: list[tuple[int, str]] = []

    def with_aligned_rows(matrix: Slot, rows: int, columns: int) -> tuple[Slot, int]:
        if columns % _CHUNK == 0 and offsets[matrix.index] % 16 == 0:
            return matrix, columns
        padded, pitch = Slot(3 + len(scratch)), ceil_div(columns, _CHUNK) * _CHUNK
        scratch.append((rows * pitch, "uint16"))
        blocks = ceil_div(rows * pitch // _CHUNK, _PAD_THREADS)
        args = (padded, matrix, rows, columns, pitch)
        steps.append(Launch(source=source, name="pad_rows", defines=index, args=args, grid=blocks, block=_PAD_THREADS))
        return padded, pitch

    left, left_pitch = with_aligned_rows(A, m, k)
    right, right_pitch = with_aligned_rows(B, k, n)
    multiply = Launch(
        source=source,
        name="multiply",
        defines={
            **case.defines,
            **params,
            **index,
            "ALIGNED": n % _CHUNK == 0 and offsets[C.index] % 16 == 0,
        },
        args=(C, left, right, m, n, k, left_pitch, right_pitch),
        grid=case.tiles(params),
        block=_threads(params),
        shared_bytes=_shared_bytes(params),
    )
    return Plan((*steps, multiply), tuple(scratch))


def vector_width(case: Case, params: Params) -> int:
    return _CHUNK


def unroll_factor(params: Params) -> int:
    return int(params["TILE_K"] // 16)
