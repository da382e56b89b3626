"""`matmul`: checks the operands and runs the best known kernel."""

from typing import Any

from spoc.device import Stream, stream_for
from spoc.errors import ArgumentError, ArgumentTypeError, WrongDeviceError
from spoc.memory import Buffer, empty
from spoc.ops.matmul.case import Case
from spoc.ops.matmul.problem import case_to_tune, check_dtype, family_for, matmul_problem
from spoc.ops.operation import Choices, overlaps


def matmul(
    a: Buffer,
    b: Buffer,
    *,
    out: Buffer | None = None,
    stream: Stream | None = None,
    tuner: Any = None,
    tune: bool = False,
) -> Buffer:
    """The product of an (m, k) and a (k, n) buffer. The 16-bit types accumulate in float32.

    It runs the winner in `tuner`'s store, or in the default store, else a default. With `tune=True` it
    first tunes a shape that has no winner.
    """
    _check(a, b, out)
    device, (m, k), n = a.device, a.shape, b.shape[1]
    case, stream = Case(m, n, k, check_dtype(device, a.dtype)), stream_for(device, stream)
    result = empty(device, (m, n), a.dtype, stream=stream) if out is None or overlaps(out, (a, b)) else out
    if k == 0:
        result._fill_bytes(0, stream)
    elif not result.is_empty:
        offsets = (result._start % 32, a._start % 32, b._start % 32)
        plan = device._part(Choices).choose(
            (case, offsets),
            lambda: matmul_problem(device, case_to_tune(device, m, n, k, a.dtype) if tune else case),
            lambda params: family_for(device.info, case.dtype).plan(case, params, offsets),
            tuner,
            tune,
            stream,
        )
        plan((result, a, b), stream)
    if out is None or result is out:
        return result
    out.copy_from(result, stream=stream)
    return out


def _check(a: Buffer, b: Buffer, out: Buffer | None) -> None:
    for name, operand in (("a", a), ("b", b), ("out", a if out is None else out)):
        if not isinstance(operand, Buffer):
            raise ArgumentTypeError(
                f"matmul: {name} must be a buffer, not {type(operand).__name__}. Use spoc.to_device(device, array)."
            )
        if operand.device is not a.device:
            raise WrongDeviceError(
                f"matmul: {name} is on another device, {operand.device.id}, and a is on {a.device.id}. "
                "Copy it over: spoc.to_device(device, buffer)."
            )
        if operand.dtype != a.dtype:
            raise ArgumentTypeError(f"matmul: {name} is {operand.dtype} and a is {a.dtype}. Give all one dtype.")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ArgumentError(f"matmul takes shapes (m, k) and (k, n), and got {a.shape} and {b.shape}.")
    if out is not None and out.shape != (a.shape[0], b.shape[1]):
        raise ArgumentError(f"matmul: out must have shape {(a.shape[0], b.shape[1])}, not {out.shape}.")
