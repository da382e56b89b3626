"""The matrix product as a tuning problem."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spoc.checks import format_bytes, whole_number
from spoc.compiler.plan import Plan, load_plan
from spoc.device import Device
from spoc.errors import ArgumentTypeError, OutOfMemoryError, UnsupportedError
from spoc.memory.dtypes import device_dtype
from spoc.memory.pool import check_fits
from spoc.ops.matmul import register_tiled, shared_tiled, tensor_core
from spoc.ops.matmul.case import ITEM_BYTES, Case, Family, Params
from spoc.ops.operation import KernelParams, Operation, launch_sizes
from spoc.protocol import DeviceInfo, DeviceKind, Feature
from spoc.tuning import Problem, Space, Trial
from spoc.tuning.checking import Tolerance
from spoc.tuning.workload import KernelWorkload, Output

_ALIGNED = (0, 0, 0)
_FAVOURITES_TRIED = 6
# A rounding step of the result, with room to spare.
_ROUNDING = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 2**-22, "float64": 2**-51}


def family_for(info: DeviceInfo, dtype: str) -> Family:
    if info.kind is DeviceKind.CPU:
        return register_tiled
    return tensor_core if ITEM_BYTES[dtype] == 2 and Feature.TENSOR_CORES in info.features else shared_tiled


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time, slowly


def check_dtype(device: Device, dtype: np.dtype[Any]) -> str:
    name = _dtype_name(dtype)
    if name not in ITEM_BYTES:
        raise ArgumentTypeError(f"matmul takes {', '.join(ITEM_BYTES)}, and not {dtype}. Convert to one of those.")
    if name == "float64" and Feature.FLOAT64 not in device.info.features:
        raise UnsupportedError(f"{device.id} ({device.name}) has no float64. Use float32.")
    return name


def case_to_tune(device: Device, m: Any, n: Any, k: Any, dtype: Any) -> Case:
    case = Case(
        whole_number("m", m, 1),
        whole_number("n", n, 1),
        whole_number("k", k, 1),
        check_dtype(device, device_dtype(dtype)),
    )
    sizes = [ITEM_BYTES[case.dtype] * count for count in (case.m * case.n, case.m * case.k, case.k * case.n)]
    check_fits(device, max(sizes), "A matrix")
    # A CPU device shares its memory with the host's copies, which checking needs.
    needed = sum(sizes) * (5 if device.info.kind is DeviceKind.CPU else 1)
    if needed > device.info.total_memory:
        raise OutOfMemoryError(
            f"Tuning a {m} × {n} × {k} product needs {format_bytes(needed)}, which does not fit in the "
            f"{format_bytes(device.info.total_memory)} of {device.id}. Use a smaller size."
        )
    return case


def random_operands(case: Case) -> list[NDArray[Any]]:
    rng = np.random.default_rng(0)
    uniform = (rng.random(shape, np.dtype(case.real)) - 0.5 for shape in ((case.m, case.k), (case.k, case.n)))
    return [values.astype(device_dtype(case.dtype), copy=False) for values in uniform]


class _Matmul:
    name = operation = Operation.MATMUL.value
    is_verified, is_callable = True, False

    def __init__(self, case: Case, family: Family, default: Params) -> None:
        self._case, self._family, self._default = case, family, default
        self.arguments = f"{case.m} × {case.n} × {case.k} {case.dtype}"

    def family(self, device: Device) -> object:
        return [self.candidate(device, self._default).launches[-1].source.text, self._case.dtype]

    def identity(self, device: Device) -> object:
        return self.arguments

    def geometry(self, params: Params) -> object:
        return launch_sizes(self._family.plan(self._case, params, _ALIGNED))

    def candidate(self, device: Device, params: Params) -> Plan:
        return self._family.plan(self._case, params, _ALIGNED)

    def workload(self) -> KernelWorkload:
        case = self._case
        a, b = random_operands(case)
        expected = a.astype(case.real, copy=False) @ b.astype(case.real, copy=False)
        # A sum's error grows with the root of its length, as does the sum: a term is about 1/12.
        typical = math.sqrt(case.k) / 12
        summing = 8 * _ROUNDING[case.real] * max(math.sqrt(case.k), 4)
        if self._family is tensor_core:  # they truncate, so their error does not cancel
            summing += case.k * 2**-24
        tolerance = Tolerance(rtol=_ROUNDING[case.dtype], atol=typical * summing + 2**-24 * (case.dtype == "float16"))
        args = (Output(shape=(case.m, case.n), dtype=a.dtype), a, b)
        return KernelWorkload(args=args, expected={0: expected}, tolerance=tolerance)

    def loader(self, device: Device, params: Params, cache_dir: Path) -> Callable[[], Callable[..., Any]]:
        return functools.partial(load_plan, device, self.candidate(device, params), cache_dir)


def space_and_favourites(case: Case, info: DeviceInfo, family: Family) -> tuple[Space, list[dict[str, int]]]:
    space = Space(family.choices(case, info), functools.partial(family.is_valid, case, info))
    favourites = [params for params in family.favourites(case, info) if params in space]
    return space, favourites[:_FAVOURITES_TRIED] or [next(iter(space))]


def matmul_problem(device: Device, case: Case) -> Problem:
    family = family_for(device.info, case.dtype)
    space, favourites = space_and_favourites(case, device.info, family)
    return Problem._of(_Matmul(case, family, favourites[0]), space, favourites)


def kernel_params(device: Device, case: Case, winner: Trial) -> KernelParams:
    family = family_for(device.info, case.dtype)
    return KernelParams(
        operation=Operation.MATMUL,
        use_shared_memory=family is not register_tiled,
        unroll_factor=family.unroll_factor(winner.params),
        vector_width=family.vector_width(case, winner.params),
        estimated_time_us=1000 * (winner.time_ms or math.nan),
        params=dict(winner.params),
        **launch_sizes(family.plan(case, winner.params, _ALIGNED)),
    )
