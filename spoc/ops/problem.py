"""An operation as a tuning problem."""

import functools
import math
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from spoc.checks import format_bytes
from spoc.compiler.kernel import as_dim3
from spoc.compiler.plan import Plan, load_plan
from spoc.device import Device
from spoc.errors import ArgumentError, OutOfMemoryError
from spoc.memory.dtypes import device_dtype
from spoc.memory.pool import check_fits
from spoc.ops.case import Candidate, Case, Params
from spoc.ops.draft import draft_for
from spoc.ops.operation import KernelParams, Operation
from spoc.ops.setting import Setting, Switches
from spoc.protocol import DeviceKind
from spoc.tuning import Problem, Space, Trial
from spoc.tuning.workload import KernelWorkload, Output

_LARGEST_SPACE, _MOST_OF_A_KIND = 300, 20
_KINDS_TRIED_FIRST, _DETAILS_TRIED_FIRST = 12, 6


def candidates_of(case: Case, setting: Setting) -> list[Candidate]:
    """Every valid one, the most promising first, all with the same names."""
    strategies = case.strategies(setting)
    found = {name: list(strategy.candidates(case, setting)) for name, strategy in strategies.items()}
    names = {name: 0 for some in found.values() if some for name in some[0].params}
    candidates = [
        Candidate(cost, {"KERNEL": name, **names, **params} if len(strategies) > 1 else params, (name, kind))
        for name, some in found.items()
        for cost, params, kind in some
    ]
    if not candidates:
        cause = (
            "With tl.disable_safe_memory_legalize, tiles must divide the shape. Pad it, or unset that key."
            if not setting.switches.guards
            else "Its blocks are too small. Use another device."
        )
        raise ArgumentError(f"No kernel on {setting.info.id} fits {case.operation} {case.label}. {cause}")
    return sorted(candidates, key=lambda candidate: candidate.cost)


@functools.lru_cache(maxsize=256)
def space_and_favourites(case: Case, setting: Setting) -> tuple[Space, list[Params]]:
    by_kind: dict[Hashable, list[Params]] = {}
    rows: list[Params] = []
    for _, params, kind in candidates_of(case, setting):
        if len(rows) < _LARGEST_SPACE and len(by_kind.setdefault(kind, [])) < _MOST_OF_A_KIND:
            by_kind[kind].append(params)
            rows.append(params)
    leaders = [some[0] for some in by_kind.values()][:_KINDS_TRIED_FIRST]
    return Space.from_rows(rows), leaders + [params for params in rows if params not in leaders][:_DETAILS_TRIED_FIRST]


class OperationTarget:
    is_verified, is_callable = True, False

    def __init__(self, case: Case, setting: Setting, default: Params) -> None:
        self.case, self.setting, self._default = case, setting, default
        self.name = self.operation = str(case.operation)
        self.arguments = case.label

    def family(self, device: Device) -> object:
        return [draft_for(self.case, self.setting, self._default).main.source.text, self.case.dtype]

    def identity(self, device: Device) -> object:
        return [self.arguments, attrs.asdict(self.setting.switches)]

    def geometry(self, params: Params) -> dict[str, Any]:
        main = draft_for(self.case, self.setting, params).main
        block = as_dim3("block", main.block, 1)
        return {"block_size": block, "grid_size": as_dim3("grid", main.grid, 0), "threads_per_block": math.prod(block)}

    def candidate(self, device: Device, params: Params) -> Plan:
        return draft_for(self.case, self.setting, params).plan

    def workload(self) -> KernelWorkload:
        inputs, expected, tolerance = self.case.example(np.random.default_rng(0))
        output = Output(shape=self.case.shapes[0], dtype=device_dtype(self.case.dtype))
        return KernelWorkload(args=(output, *inputs), expected={0: expected}, tolerance=tolerance)

    def loader(self, device: Device, params: Params, cache_dir: Path) -> Callable[[], Callable[..., Any]]:
        return functools.partial(load_plan, device, self.candidate(device, params), cache_dir)

    def kernel_params(self, winner: Trial) -> KernelParams:
        name: Any = self.operation
        return KernelParams(
            operation=Operation(name) if name in list(Operation) else name,
            estimated_time_us=1000 * (winner.time_ms or math.nan),
            params=dict(winner.params),
            **draft_for(self.case, self.setting, winner.params).traits._asdict(),
            **self.geometry(winner.params),
        )


def problem_of(device: Device, case: Case, switches: Switches) -> Problem:
    case, setting = case.as_tuned(), Setting(device.info, switches)
    space, favourites = space_and_favourites(case, setting)
    return Problem._of(OperationTarget(case, setting, favourites[0]), space, favourites)


def check_can_tune(device: Device, case: Case) -> None:
    sizes = [case.item_bytes * math.prod(shape) for shape in case.shapes]
    check_fits(device, max(sizes), "An operand")
    # A CPU device shares its memory with the host's copies, which checking needs.
    needed = sum(sizes) * (5 if device.info.kind is DeviceKind.CPU else 1)
    if needed > device.info.total_memory:
        raise OutOfMemoryError(
            f"Tuning {case.operation} {case.label} needs {format_bytes(needed)}, which does not fit in the "
            f"{format_bytes(device.info.total_memory)} of {device.id}. Use a smaller size."
        )
