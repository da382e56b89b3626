"""`matmul`: checks the operands and runs the best known kernel."""

from typing import Any

from spoc.device import Stream, stream_for
from spoc.errors import ArgumentError, ArgumentTypeError, WrongDeviceError
from spoc.memory import Buffer, MemoryKind, empty
from spoc.memory.borrowing import Loan, device_of
from spoc.ops.matmul.case import Case
from spoc.ops.matmul.problem import case_to_tune, check_dtype, family_for, matmul_problem
from spoc.ops.operation import Choices


def matmul(a: Any, b: Any, *, out: Any = None, stream: Any = None, tuner: Any = None, tune: bool = False) -> Any:
    """The product of an (m, k) and a (k, n) buffer. The 16-bit types accumulate in float32.

    It runs the winner in `tuner`'s store, or in the default store, else a default. With `tune=True` it
    first tunes a shape that has no winner. Other libraries' device arrays are taken in place. It returns
    `out`, or a new buffer.
    """
    device = device_of(a)
    if device is None:
        raise _not_a_buffer("a", a)
    chosen = stream_for(device, stream)
    with Loan(device, (a, b, out), chosen) as (left, right, target):
        _check(left, right, target)
        is_direct = target is not None and not target._overlaps(left) and not target._overlaps(right)
        result = target if is_direct else empty(device, (left.shape[0], right.shape[1]), left.dtype, stream=chosen)
        _multiply(result, left, right, chosen, tuner, tune)
        if target is not None and not is_direct:
            target.copy_from(result, stream=chosen)
    return result if out is None else out


def _multiply(c: Buffer, a: Buffer, b: Buffer, stream: Stream, tuner: Any, tune: bool) -> None:
    device, (m, k), n = a.device, a.shape, b.shape[1]
    case = Case(m, n, k, check_dtype(device, a.dtype))
    if k == 0 or c.is_empty:
        c._fill_bytes(0, stream)
        return
    offsets = (c._start % 32, a._start % 32, b._start % 32)
    plan = device._part(Choices).choose(
        (case, offsets),
        lambda: matmul_problem(device, case_to_tune(device, m, n, k, a.dtype) if tune else case),
        lambda params: family_for(device.info, case.dtype).plan(case, params, offsets),
        tuner,
        tune,
        stream,
    )
    plan((c, a, b), stream)


def _not_a_buffer(name: str, operand: Any) -> ArgumentTypeError:
    kind = "pinned memory" if isinstance(operand, Buffer) else type(operand).__name__
    return ArgumentTypeError(f"matmul: {name} must be on a device, and is {kind}. Use spoc.to_device(device, array).")


def _check(a: Buffer, b: Buffer, out: Buffer | None) -> None:
    for name, operand in (("a", a), ("b", b), ("out", a if out is None else out)):
        if not isinstance(operand, Buffer) or operand.kind is MemoryKind.PINNED:
            raise _not_a_buffer(name, operand)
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
    if out is not None:
        out._require_writable("matmul: out")
