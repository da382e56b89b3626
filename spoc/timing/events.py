"""Events. Drivers cannot tell the ways of misusing one apart, so the state is kept here."""

from collections.abc import Callable
from typing import TypeVar

from spoc.device import Device, Stream, release_with, require_device, stream_for
from spoc.errors import ArgumentTypeError, EventDestroyedError, EventNotRecordedError, WrongDeviceError


class Handle:
    """What events and timers share: a device, and a driver's resource that is released once."""

    _noun: str

    def __init__(self, device: Device, release: Callable[[], None]) -> None:
        self.device = device
        self._release = release_with(self, release)

    def _stream(self, stream: Stream | None) -> Stream:
        if isinstance(stream, Stream) and stream.device is not self.device:
            raise WrongDeviceError(
                f"This {self._noun} is from another device: it belongs to {self.device.id}, and the stream "
                f"to {stream.device.id}. Create one for each device."
            )
        return stream_for(self.device, stream)


AnyHandle = TypeVar("AnyHandle", bound=Handle)


def require(kind: type[AnyHandle], handle: object) -> AnyHandle:
    if not isinstance(handle, kind):
        raise ArgumentTypeError(f"Expected what create_{kind._noun}(device) returns, not {handle!r}.")
    return handle


def require_alive(kind: type[AnyHandle], handle: object) -> AnyHandle:
    checked = require(kind, handle)
    if not checked._release.alive:
        raise EventDestroyedError(f"This {kind._noun} was destroyed. Make another with create_{kind._noun}.")
    return checked


class DeviceEvent(Handle):
    """A point in a stream of one `device`, which the host can wait for. `create_event` makes one."""

    _noun = "event"

    def __init__(self, device: Device) -> None:
        with device._lock:
            self._event = device._context.create_event()
        self._is_recorded = False
        super().__init__(device, self._event.destroy)

    def _recorder_on(self, stream: Stream | None) -> Callable[[], None]:
        chosen = require_alive(DeviceEvent, self)._stream(stream)
        return lambda: record_event(self, chosen)


def require_recorded(event: object) -> DeviceEvent:
    checked = require_alive(DeviceEvent, event)
    if not checked._is_recorded:
        raise EventNotRecordedError("This event was never recorded. Call record_event(event) first.")
    return checked


def create_event(device: Device) -> DeviceEvent:
    """Makes an event for a device. It is released by `destroy_event`, or when it is collected."""
    return DeviceEvent(require_device(device))


def record_event(event: DeviceEvent, stream: Stream | None = None) -> None:
    """Marks the end of the work queued so far on `stream`, by default the current one."""
    stream = require_alive(DeviceEvent, event)._stream(stream)
    with event.device._lock:
        event._event.record(stream._queue)
    event._is_recorded = True


def synchronize_event(event: DeviceEvent) -> None:
    """Waits until the device reaches the event."""
    require_recorded(event)._event.synchronize()


def destroy_event(event: DeviceEvent) -> None:
    """Releases the event. Doing so twice is harmless."""
    require(DeviceEvent, event)._release()
