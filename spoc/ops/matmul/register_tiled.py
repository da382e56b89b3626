"""The space and the launches of register_tiled.cl, for CPUs."""

from collections.abc import Sequence

from spoc.compiler.plan import Launch, Plan, Slot
from spoc.ops.matmul.case import ITEM_BYTES, A, B, C, Case, Params, ceil_div, kernel_source, not_far_past
from spoc.protocol import DeviceInfo

_PACKED_ROWS = 16


def _lanes(case: Case, info: DeviceInfo) -> int:
    return min(max(info.vector_bytes // ITEM_BYTES[case.real], 2), 16)


def _registers(info: DeviceInfo) -> int:
    return 16 if info.vector_bytes == 32 else 32  # AVX has 16; AVX-512 and NEON have 32


def choices(case: Case, info: DeviceInfo) -> dict[str, Sequence[int]]:
    widths = not_far_past(case.n, [width for width in (2, 4, 8, 16) if width <= _lanes(case, info)])
    return {
        "ROWS": not_far_past(case.m, (1, 2, 3, 4, 5, 6, 8, 10, 12)),
        "VECTORS": not_far_past(ceil_div(case.n, widths[-1]), (1, 2, 3, 4, 5, 6)),
        "VECTOR_WIDTH": widths[-2:],
        "TILES": (1, 4, 16),
        "UNROLL": (1, 2, 4),
    }


def is_valid(case: Case, info: DeviceInfo, params: Params) -> bool:
    # The sums, a row of the panel and one element of A.
    return bool((params["ROWS"] + 1) * params["VECTORS"] + 1 <= _registers(info))


def favourites(case: Case, info: DeviceInfo) -> list[dict[str, int]]:
    space = choices(case, info)
    return [
        {
            "ROWS": min(rows, space["ROWS"][-1]),
            "VECTORS": min(vectors, space["VECTORS"][-1]),
            "VECTOR_WIDTH": space["VECTOR_WIDTH"][-1],
            "TILES": 4,
            "UNROLL": 2,
        }
        for rows, vectors in ((6, 4), (8, 3), (6, 2), (4, 3), (12, 2), (4, 4))
    ]


def plan(case: Case, params: Params, offsets: tuple[int, int, int]) -> Plan:
    m, n, k = case.m, case.n, case.k
    width = params["VECTORS"] * params["VECTOR_WIDTH"]
    panels = ceil_div(n, width)

    def launch(name: str, used: Params, args: tuple[object, ...], items: int) -> Launch:
        # Each kernel gets only the macros that it reads, so that candidates share its binary.
        defines = {**case.defines, name.upper(): 1, "VECTOR_WIDTH": params["VECTOR_WIDTH"], **used}
        source = kernel_source("register_tiled.cl")
        return Launch(source=source, name=name, defines=defines, args=args, grid=items, block=1)

    packed, left = Slot(3), A
    scratch = [(panels * width * k, case.real)]
    steps = [launch("pack_panels", {"VECTORS": params["VECTORS"]}, (packed, B, n, k), ceil_div(k, _PACKED_ROWS))]
    if case.dtype != case.real:
        left = Slot(4)
        scratch.append((m * k, case.real))
        steps.append(launch("widen", {}, (left, A, k), m))
    items = panels * ceil_div(m, params["ROWS"] * params["TILES"])
    return Plan((*steps, launch("multiply", params, (C, left, packed, m, n, k), items)), tuple(scratch))


def vector_width(case: Case, params: Params) -> int:
    return int(params["VECTOR_WIDTH"])


def unroll_factor(params: Params) -> int:
    return int(params["UNROLL"])
