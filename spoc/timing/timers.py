"""Timers: two points on one stream, and the device's time between them."""

from __future__ import annotations

import math

from spoc.device import Device, Stream, require_device
from spoc.errors import DeviceError, EventNotRecordedError
from spoc.protocol import EVENT, EVENT_PAIR
from spoc.timing.events import Handle, require, require_alive


class Timer(Handle):
    """Measures the time between two points in a stream of one `device`. `create_timer` makes one.

    As a context manager, it starts on entry and stops on exit.
    """

    _noun = "timer"

    def __init__(self, device: Device) -> None:
        with device._lock:
            self._pair = device._context.create_event_pair()
        self._started: tuple[Stream, EVENT] | None = None
        self._is_stopped = False
        super().__init__(device, self._pair.destroy)

    @property
    def elapsed_ms(self) -> float:
        """The milliseconds from the start to the stop. Reading it waits for the stop."""
        return timer_elapsed_ms(self)

    def __enter__(self) -> Timer:
        timer_start(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._release.alive and not self._is_stopped:
            timer_stop(self)


def create_timer(device: Device) -> Timer:
    """A reusable timer. It is released by `timer_destroy`, or when it is collected."""
    return Timer(require_device(device))


def timer_start(timer: Timer, stream: Stream | None = None) -> None:
    """Starts, or starts again, on `stream`: by default the current one."""
    stream = require_alive(Timer, timer)._stream(stream)
    with timer.device._lock:
        timer._started = (stream, timer._pair.start(stream._queue))
        timer._is_stopped = False


def timer_stop(timer: Timer, stream: Stream | None = None) -> None:
    """Stops after the work queued so far on `stream`: by default the one that it started on."""
    if require_alive(Timer, timer)._started is None or timer._started is None:
        raise EventNotRecordedError("This timer was never started. Call timer_start(timer) first.")
    started_on, start = timer._started
    stream = started_on if stream is None else timer._stream(stream)
    with timer.device._lock:
        if stream is not started_on:
            stream._queue.wait(start)
        timer._pair.stop(stream._queue)
    timer._is_stopped = True


def timer_elapsed_ms(timer: Timer) -> float:
    """Waits for the stop, and gives the milliseconds since the start."""
    if not require_alive(Timer, timer)._is_stopped:
        missing = "started" if timer._started is None else "stopped"
        raise EventNotRecordedError(f"This timer was never {missing}. Call timer_start(timer), then timer_stop(timer).")
    elapsed = timer._pair.elapsed_ms()
    if not 0 <= elapsed < math.inf:
        raise impossible_time(timer.device, elapsed)
    return elapsed


def timer_destroy(timer: Timer) -> None:
    """Releases the timer. Doing so twice is harmless."""
    require(Timer, timer)._release()


def impossible_time(device: Device, elapsed: float) -> DeviceError:
    return DeviceError(
        f"The driver of {device.id} reported an impossible time, {elapsed} ms. Try again; "
        "if it persists, update the driver."
    )


class SparePairs:
    """Event pairs kept for reuse: creating one costs more than using it."""

    _MAX_SPARE = 1024

    def __init__(self, device: Device) -> None:
        self._create = device._context.create_event_pair
        self.default_stream = device.default_stream
        self.pairs: list[EVENT_PAIR] = []

    def take(self) -> EVENT_PAIR:
        try:
            return self.pairs.pop()
        except IndexError:
            return self._create()

    def give_back(self, *pairs: EVENT_PAIR) -> None:
        room = max(self._MAX_SPARE - len(self.pairs), 0)
        self.pairs.extend(pairs[:room])
        for pair in pairs[room:]:
            pair.destroy()
