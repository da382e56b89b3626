"""The two kinds of thing that a worker can run: compiled kernels, and whatever a function builds."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spoc.bounded import put_bounded
from spoc.checking.outputs import DeviceOutputs, Outputs, outputs_by_position, poison, poison_byte, without_copy
from spoc.compiler.kernel import Kernel, uses_of
from spoc.compiler.plan import LoadedPlan, Slot
from spoc.device import Device
from spoc.memory import Buffer
from spoc.memory.ordering import Use
from spoc.tuning.messages import Compiled, FunctionWorkload, KernelWorkload, Output, RanOnWrongDevice
from spoc.tuning.records import Params, params_key
from spoc.tuning.worker.guarded_buffers import GuardedBuffers

# How many built functions are kept. Few, since each may hold tensors of its own.
_MAX_BUILT = 7


class Runnable(NamedTuple):
    """A loaded candidate, as the functions that checking and timing it need."""

    run: Callable[[], object]
    reset: Callable[[], None] | None
    """Puts back the arguments that a run changes."""
    run_afresh: Callable[[], DeviceOutputs]
    """Runs once from the caller's values, waits, and returns the outputs."""
    repair: Callable[[], bool]
    """Restores any read-only input that has been overwritten. Returns whether there was one."""


class KernelHarness:
    """Runs compiled kernels on a workload's arguments, which it keeps in guarded buffers."""

    is_foreign = False

    def __init__(self, device: Device, workload: KernelWorkload) -> None:
        self._device = device
        self._workload = workload
        self._buffers = GuardedBuffers(device, workload)
        self.overrun = self._buffers.overrun
        # The arguments that any candidate so far may write, since macros can change which are const.
        self._written: set[int] = {at for at, value in enumerate(workload.args) if isinstance(value, Output)}

    def load(self, candidate: Compiled) -> Runnable:
        device = self._device
        buffers = self._buffers
        plan = candidate.plan
        texts = plan.texts(device.info.language)
        kernels = tuple(
            Kernel(device, name, binary, text) for (text, name), binary in zip(texts, candidate.binaries, strict=True)
        )
        self._written |= buffers.buffer_positions & {
            arg.index
            for step, kernel in zip(plan.launches, kernels, strict=True)
            for arg, use in zip(step.args, uses_of(kernel), strict=False)
            if isinstance(arg, Slot) and use is Use.WRITE
        }
        self._written |= set(self._workload.expected or ())
        loaded = LoadedPlan(plan, kernels)
        written = sorted(self._written)
        outputs = [at for at in written if isinstance(self._workload.args[at], Output)]
        checked = [*self._workload.expected, *outputs] if self._workload.expected else written
        changed = [at for at in written if not isinstance(self._workload.args[at], Output)]

        def run_afresh() -> DeviceOutputs:
            buffers.restore(written, poison=True)
            loaded(buffers.args)
            device.synchronize()
            return {at: buffers.args[at] for at in checked}

        reset = (lambda: buffers.restore(changed, poison=False)) if changed else None
        return Runnable(lambda: loaded(buffers.args), reset, run_afresh, lambda: buffers.repair(written))

    def unwritten(self, outputs: Outputs) -> str | None:
        """A message about the first output element that still holds the marker value, or None."""
        for position, values in outputs.items():
            # Narrow integers are skipped, since one can equal the marker value by chance.
            if isinstance(self._workload.args[position], Output) and (
                values.itemsize >= 4 or values.dtype == bool or poison_byte(values.dtype) == 0xFF
            ):
                is_poison = (values.reshape(-1, 1).view(np.uint8) == poison_byte(values.dtype)).all(axis=1)
                if is_poison.any():
                    return f"It did not write element {int(is_poison.argmax())} of argument {position}, an output."
        return None


class FunctionHarness:
    """Runs the functions that a user's `build` returns, and keeps the latest few."""

    is_foreign = True

    def __init__(self, device: Device, workload: FunctionWorkload) -> None:
        self._device = device
        self._build = pickle.loads(workload.pickled_build)  # from our own parent process, never from a file
        self._built: dict[str, Callable[[], object]] = {}

    def build(self, params: Params) -> Callable[[], object]:
        key = params_key(params)
        if key not in self._built:
            fn = self._build(dict(params))
            if not callable(fn):
                raise TypeError(f"build(params) must return a function, and returned {fn!r}")
            put_bounded(self._built, key, fn, _MAX_BUILT)
        return self._built[key]

    def load(self, candidate: Params) -> Runnable:
        fn = self.build(candidate)

        def run_afresh() -> DeviceOutputs:
            # A candidate that writes nothing must not pass on what an earlier one left in its output.
            for stale in outputs_by_position(fn()).values():
                poison(stale)
            result = fn()
            self._device.synchronize()
            return {
                position: self._on_our_device(without_copy(value))
                for position, value in outputs_by_position(result).items()
            }

        return Runnable(fn, None, run_afresh, lambda: False)

    def _on_our_device(self, values: Buffer | NDArray[Any]) -> Buffer | NDArray[Any]:
        if isinstance(values, Buffer) and values.device.info.hardware_id != self._device.info.hardware_id:
            raise RanOnWrongDevice(
                f"The function ran on {values.device.id}, and {self._device.id} is the device that is timed. "
                "Create its tensors inside build, on the device that spoc.get_device() gives there."
            )
        return values

    def overrun(self) -> None:
        """Finds nothing: the buffers are the function's own, so they have no guard zones."""

    def unwritten(self, outputs: Outputs) -> None:
        pass
