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

# Few, since each may hold tensors of its own. One more exists while the next is being built.
_MAX_BUILT = 7


class Runnable(NamedTuple):
    run: Callable[[], object]
    reset: Callable[[], None] | None
    """Puts back the arguments that a run changes."""
    run_afresh: Callable[[], DeviceOutputs]
    """Runs from the caller's values, and waits."""
    repair: Callable[[], bool]


class KernelHarness:
    is_foreign = False

    def __init__(self, device: Device, workload: KernelWorkload) -> None:
        self._device = device
        self._workload = workload
        self._buffers = GuardedBuffers(device, workload)
        self.overrun = self._buffers.overrun
        # Also those that earlier candidates wrote, since macros can change which are const.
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
        for position, values in outputs.items():
            # A narrow integer can be the poison by chance.
            if isinstance(self._workload.args[position], Output) and (
                values.itemsize >= 4 or values.dtype == bool or poison_byte(values.dtype) == 0xFF
            ):
                is_poison = (values.reshape(-1, 1).view(np.uint8) == poison_byte(values.dtype)).all(axis=1)
                if is_poison.any():
                    return f"It did not write element {int(is_poison.argmax())} of argument {position}, an output."
        return None


class FunctionHarness:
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
        """The buffers are the function's own, so they have no guards."""

    def unwritten(self, outputs: Outputs) -> None:
        pass
