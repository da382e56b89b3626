"""`Profiler`: the range in which Nsight Systems and Nsight Compute collect."""

import threading
import warnings
from typing import Self

from spoc.abilities import CAPTURE_RANGE, has_ability
from spoc.device import Device, release_quietly, require_device
from spoc.errors import SpocWarning


class _Depth:
    """Counts a device's open `Profiler` blocks. Drivers do not, so an inner stop would end the outer range."""

    def __init__(self, device: Device) -> None:
        self.lock = threading.Lock()
        self.count = 0


class Profiler:
    """A context manager that marks where Nsight Systems and Nsight Compute collect. It nests, also across threads.

    It calls `cuProfilerStart` and `cuProfilerStop`. Run the program under `ncu --profile-from-start off`, or `nsys
    profile --capture-range=cudaProfilerApi`.
    """

    def __init__(self, device: Device) -> None:
        self.device = require_device(device)
        """The device whose work is collected. On a backend with no such tool, entering only warns."""

    def __enter__(self) -> Self:
        context = self.device._context
        depth = self.device._part(_Depth)
        with depth.lock:
            if depth.count == 0:
                if has_ability(context, CAPTURE_RANGE):
                    context.start_capture_range()
                else:
                    warnings.warn(
                        f"Profiler does nothing on {self.device.id}: no tool such as Nsight listens on "
                        f"{self.device.backend}. Use `spoc profile script.py` or spoc.record_profile() instead.",
                        SpocWarning,
                        stacklevel=2,
                    )
            depth.count += 1
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        context = self.device._context
        depth = self.device._part(_Depth)
        with depth.lock:
            depth.count -= 1
            if depth.count or not has_ability(context, CAPTURE_RANGE):
                return
            if error_type:  # which a second error should not hide
                release_quietly(context.stop_capture_range)
                return
            try:
                self.device.synchronize()  # or the tool would miss work that is still queued
            finally:
                context.stop_capture_range()
