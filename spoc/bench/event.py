"""An event in PyTorch's style."""

from __future__ import annotations

from typing import Any

from spoc.bench.callers_device import callers_device
from spoc.device import Stream, release_with, stream_for
from spoc.errors import ArgumentTypeError, EventError, EventNotRecordedError, WrongDeviceError


class Event:
    """A timing event with the interface of `torch.cuda.Event`, on any backend.

    It is on the caller's current device, unless `device` names another. Timing is on whatever `enable_timing` says.
    """

    def __init__(self, enable_timing: bool = True, *, device: Any = None) -> None:
        self.device = callers_device(device)
        with self.device._lock:
            self._event = self.device._context.create_event(timing=True)
        self._is_recorded = False
        release_with(self, self._event.destroy)

    def record(self, stream: Stream | None = None) -> None:
        """Places the event after the work queued so far on `stream`, by default the current one."""
        queue = stream_for(self.device, stream)._queue
        with self.device._lock:
            self._event.record(queue)
        self._is_recorded = True

    def query(self) -> bool:
        """Whether the device has reached the event."""
        return bool(self._recorded().is_done())

    def synchronize(self) -> None:
        """Waits until the device reaches the event."""
        self._recorded().synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to `end_event`. Waits for both."""
        if not isinstance(end_event, Event):
            raise ArgumentTypeError(f"elapsed_time takes another Event, not {end_event!r}.")
        if end_event.device is not self.device:
            raise WrongDeviceError(
                f"The end event is from another device, {end_event.device.id}, whose clock differs from that of "
                f"{self.device.id}. Record both on one device."
            )
        elapsed: float = end_event._recorded().ms_since(self._recorded())
        if not elapsed >= 0:
            raise EventError(f"The end event came {-elapsed} ms before the start. Call start.elapsed_time(end).")
        return elapsed

    def _recorded(self) -> Any:
        if not self._is_recorded:
            raise EventNotRecordedError("This event was never recorded. Call event.record() first.")
        return self._event
