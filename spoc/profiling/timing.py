"""Times one call of a function, on a device or on the host."""

import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import TypeVar

from spoc import checks
from spoc.device import Device, Stream, require_device
from spoc.memory.ordering import join
from spoc.profiling.timers import SparePairs, read_pair
from spoc.protocol import EVENT

T = TypeVar("T")


class _Timings(threading.local):
    def __init__(self) -> None:
        # For each timing in progress: its start, and its streams, the first being the one it runs on.
        self.open: list[tuple[EVENT, list[Stream]]] = []


_timings = _Timings()


def _notice(stream: Stream) -> None:
    for start, streams in _timings.open:
        if stream.device is streams[0].device and stream not in streams:
            stream._queue.wait(start)  # or its work could run before the clock starts
            streams.append(stream)


Stream._on_use = _notice


def _gather(streams: list[Stream]) -> None:
    """Makes the first stream wait for the others."""
    device = streams[0].device
    with device._lock:
        for stream in streams[1:]:
            end = device._context.create_event()
            try:
                end.record(stream._queue)
                streams[0]._queue.wait(end)
            finally:
                end.destroy()


def timed(device: Device, fn: Callable[[], T]) -> tuple[T, float]:
    """Calls `fn` once. Returns its result, and the device's milliseconds from before it to after its work.

    Gaps count, as does work on every spoc stream of this device that `fn` uses in this thread.
    """
    if type(device) is not Device or not callable(fn):
        require_device(device)
        checks.function("fn", fn)
    spare = device._part(SparePairs)
    stream = device.current_stream
    queue, streams, open_timings = stream._queue, [stream], _timings.open
    with device._lock:
        if not stream._has_joined:
            join(stream)
        pair = spare.take()
    try:
        open_timings.append((pair.start(queue), streams))
        try:
            result = fn()
        finally:
            open_timings.pop()
        if len(streams) > 1:
            _gather(streams)
        pair.stop(queue)
        return result, read_pair(pair)
    finally:
        spare.give_back(pair)


def time(label: str, device: Device, fn: Callable[[], T]) -> T:
    """Like `timed`, but prints `[label] 1.234 ms` and returns only the result."""
    result, elapsed = timed(device, fn)
    print(f"[{checks.printable(label)}] {elapsed:.3f} ms")
    return result


def cpu_timed(fn: Callable[[], T]) -> tuple[T, float]:
    """Calls `fn` once. Returns its result, and the milliseconds on the host's monotonic clock."""
    checks.function("fn", fn)
    start = perf_counter_ns()
    result = fn()
    return result, (perf_counter_ns() - start) / 1e6


def cpu_time(label: str, fn: Callable[[], T]) -> T:
    """Like `cpu_timed`, but prints `[label] 1.234 ms (CPU)` and returns only the result."""
    result, elapsed = cpu_timed(fn)
    print(f"[{checks.printable(label)}] {elapsed:.3f} ms (CPU)")
    return result
