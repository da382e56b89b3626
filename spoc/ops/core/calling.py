"""One call of an operation: checks its operands, and runs the best known kernel on them."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from spoc.compiler.pass_context import PassContext
from spoc.device import stream_for
from spoc.errors import ArgumentError, ArgumentTypeError, UnsupportedError, WrongDeviceError
from spoc.memory import Buffer, MemoryKind, empty
from spoc.memory.borrowing import Loan, device_of
from spoc.memory.raw import may_overlap
from spoc.ops.core.case import ITEM_BYTES, Case, Shape
from spoc.ops.core.kernel_target import WELL_ALIGNED
from spoc.ops.core.plan_builder import builder_for
from spoc.ops.core.plan_cache import PlanCache
from spoc.ops.core.problem import check_can_tune, problem_of
from spoc.ops.core.switching import kernel_target_for
from spoc.protocol import DeviceInfo, Feature
from spoc.tuning.description import describe
from spoc.tuning.problems.spec import ProblemSpec


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time, slowly


def check_dtype(name: str, info: DeviceInfo, dtype: np.dtype[Any]) -> str:
    found = _dtype_name(dtype)
    if found not in ITEM_BYTES:
        raise ArgumentTypeError(f"{name} takes {', '.join(ITEM_BYTES)}, and not {dtype}. Convert to one of those.")
    if found == "float64" and Feature.FLOAT64 not in info.features:
        raise UnsupportedError(f"{info.id} ({info.name}) has no float64. Use float32.")
    return found


def is_number(value: Any) -> bool:
    if isinstance(value, np.generic | np.ndarray):
        return value.ndim == 0 and (value.dtype.kind in "biuf" or value.dtype.name == "bfloat16")
    return isinstance(value, numbers.Real)


class Call:
    """One call of an operation: it checks the operands, provides the output, and runs the kernels.

    Inside its `with` block, `operands` are buffers of one device and dtype. An optional one may be None.
    """

    def __init__(
        self,
        name: str,
        operands: Mapping[str, Any],
        out: Any,
        stream: Any,
        tuner: Any,
        tune: bool,
        optional: Sequence[str] = (),
    ) -> None:
        self._name = name
        self._tuner = tuner
        self._tune = bool(tune)
        self.result = out
        first_name, first = next(iter(operands.items()))
        device = device_of(first)
        if device is None:
            raise self._not_a_buffer(first_name, first)
        self.device = device
        self.stream = stream_for(device, stream)
        self._loan = Loan(device, (*operands.values(), out), self.stream)
        *self.operands, self._out = self._loan.values
        self._staged: Buffer | None = None
        for label, operand in zip((*operands, "out"), self._loan.values, strict=True):
            if operand is not None or (label != "out" and label not in optional):
                self._check(label, operand, first_name)
        self.dtype = check_dtype(name, device.info, self.operands[0].dtype)

    def __enter__(self) -> Self:
        self._loan.__enter__()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._staged is not None and error_type is None:
            self._out.copy_from(self._staged, stream=self.stream)
        self._loan.__exit__()

    def _not_a_buffer(self, label: str, operand: Any) -> ArgumentTypeError:
        kind = "pinned memory" if isinstance(operand, Buffer) else type(operand).__name__
        return ArgumentTypeError(
            f"{self._name}: {label} must be on a device, and is {kind}. Use spoc.to_device(device, array)."
        )

    def _check(self, label: str, operand: Any, first_name: str) -> None:
        if not isinstance(operand, Buffer) or operand.kind is MemoryKind.PINNED:
            raise self._not_a_buffer(label, operand)
        if operand.device is not self.device:
            raise WrongDeviceError(
                f"{self._name}: {label} is on another device, {operand.device.id}, and {first_name} is on "
                f"{self.device.id}. Copy it over: spoc.to_device(device, buffer)."
            )
        if operand.dtype != (dtype := self.operands[0].dtype):
            raise ArgumentTypeError(
                f"{self._name}: {label} is {operand.dtype} and {first_name} is {dtype}. Give all one dtype."
            )

    def number(self, label: str, value: Any) -> float:
        if not is_number(value):
            raise ArgumentTypeError(f"{self._name}: {label} must be a number, not {type(value).__name__}.")
        if self.dtype == "float64" or abs(value) < 3e38:
            return float(value)
        with np.errstate(over="ignore"):
            return float(np.float32(value))

    def output(self, shape: Shape, *, is_read: bool = False) -> Buffer:
        """Where the kernels write: `out`, unless an operand overlaps it."""
        out: Buffer | None = self._out
        if out is None:
            self.result = made = empty(self.device, shape, self.operands[0].dtype, stream=self.stream)
            return made
        if out.shape != shape:
            raise ArgumentError(f"{self._name}: out must have shape {shape}, not {out.shape}.")
        out._require_writable(f"{self._name}: out")
        if not any(operand is not None and may_overlap(out, operand) for operand in self.operands):
            return out
        self._staged = empty(self.device, shape, out.dtype, stream=self.stream)
        if is_read:
            self._staged.copy_from(out, stream=self.stream)
        return self._staged

    def run(self, case: Case, *args: Any) -> None:
        """`args` are the output, then what the case's example has as inputs. An empty output needs no work."""
        if args[0].is_empty:
            return
        device = self.device
        context = PassContext.current()
        alignments = tuple(math.gcd(getattr(arg, "_start", 0), WELL_ALIGNED) for arg in args)

        def as_problem() -> ProblemSpec:
            if self._tune:
                check_can_tune(device.info, case)
            return problem_of(describe(device), case)

        plan = device._part(PlanCache).choose(
            (case, alignments, context),
            as_problem,
            lambda params: builder_for(case, kernel_target_for(device.info, context, alignments), params).plan,
            self._tuner,
            self._tune,
            self.stream,
        )
        plan(args, self.stream)
