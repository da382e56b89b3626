"""`EVENT` and `EVENT_PAIR` over markers, and the driver's own record of a command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyopencl as cl

from spoc.protocol import DeviceInfo
from spoc_opencl.clock import Clock, Stamper
from spoc_opencl.driver import translating

if TYPE_CHECKING:
    from spoc_opencl.queue import Queue

_START, _END = cl.profiling_info.START, cl.profiling_info.END


@translating
def has_ended(event: Any) -> bool:
    # A failed command has a negative status.
    return bool(event.command_execution_status <= cl.command_execution_status.COMPLETE)


class Event:
    """An `EVENT` that queues a marker, or another tiny command, each time that it is recorded."""

    def __init__(self, device: DeviceInfo, clock: Clock | None) -> None:
        self.device = device
        self.handle: Any = None
        self._stamp: Stamper = clock.stamp if clock else cl.enqueue_marker
        self._tick_ns = clock.tick_ns if clock else 1.0

    @translating
    def record(self, queue: Queue) -> None:
        self.handle = self._stamp(queue.handle)
        queue.handle.flush()  # or another queue could wait for it for ever

    def is_done(self) -> bool:
        return has_ended(self.handle)

    @translating
    def synchronize(self) -> None:
        self.handle.wait()

    @translating
    def ms_since(self, earlier: Event) -> float:
        cl.wait_for_events([earlier.handle, self.handle])
        return float(self.handle.profile.end - earlier.handle.profile.end) * self._tick_ns / 1e6

    def destroy(self) -> None:
        self.handle = None


class EventPair:
    """An `EVENT_PAIR` of two timed events."""

    def __init__(self, device: DeviceInfo, clock: Clock) -> None:
        self.device = device
        self._start = Event(device, clock)
        self._stop = Event(device, clock)

    def start(self, queue: Queue) -> Event:
        self._start.record(queue)
        return self._start

    def stop(self, queue: Queue) -> None:
        self._stop.record(queue)

    def is_done(self) -> bool:
        return self._stop.is_done()

    def elapsed_ms(self) -> float:
        return self._stop.ms_since(self._start)

    def destroy(self) -> None:
        self._start.destroy()
        self._stop.destroy()


class Command:
    """A `COMMAND` whose times come from its own OpenCL event."""

    __slots__ = ("_clock", "_event")

    def __init__(self, event: Any, clock: Clock) -> None:
        self._event = event
        self._clock = clock

    def is_done(self) -> bool:
        return has_ended(self._event)

    def interval_ns(self) -> tuple[int, int]:
        # Profiling calls this for every launch, mostly once it has ended. Until then the driver refuses.
        try:
            end, start = self._event.get_profiling_info(_END), self._event.get_profiling_info(_START)
        except cl.Error:
            end = 0
        if not end:
            start, end = self._wait_for_stamps()
        tick = self._clock.tick_ns
        # Timestamps can pass 2**53, so they stay integers where they can.
        return (start, end) if tick == 1 else (round(start * tick), round(end * tick))

    @translating
    def _wait_for_stamps(self) -> tuple[int, int]:
        self._event.wait()
        return self._event.profile.start, self._event.profile.end

    @translating
    def queued_ns(self) -> int:
        queued = int(self._event.profile.queued)
        tick = self._clock.tick_ns
        return queued if tick == 1 else round(queued * tick)
