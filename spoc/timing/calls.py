"""Times one call of a function, on a device or on the host."""

from collections.abc import Callable
from math import inf
from time import perf_counter_ns
from typing import TypeVar

from spoc import checks
from spoc.device import Device, require_device
from spoc.memory.following import gather, timings
from spoc.memory.ordering import join
from spoc.text import printable
from spoc.timing.timers import SparePairs, impossible_time

T = TypeVar("T")


def timed(device: Device, fn: Callable[[], T]) -> tuple[T, float]:
    """Calls `fn` once. Returns its result, and the device's milliseconds from before it to after its work.

    Gaps count. So does work on every spoc stream of this device that `fn` uses in this thread, and on
    PyTorch's and CuPy's current streams. For a short kernel's own time, use `spoc.bench.measure`.
    """
    # Written out for the usual case, since this function's own cost is in every reading of an idle device.
    try:
        spare = device._parts[SparePairs]
    except (AttributeError, KeyError):
        spare = require_device(device)._part(SparePairs)
    is_plain = device._thread.stream is None and device._find_callers_queue() is None
    streams = [spare.default_stream] if is_plain else device._callers_streams()
    queue, open_timings = streams[0]._queue, timings.open
    if not streams[0]._has_joined:
        join(streams[0])  # so that any other stream that fn uses is noticed
    try:
        pair = spare.pairs.pop()
    except IndexError:
        pair = spare.take()
    try:
        start = pair.start(queue)
        if not is_plain:
            for other in streams[1:]:
                other._queue.wait(start)
        open_timings.append((start, streams, None))
        try:
            result = fn()
        except TypeError:
            checks.function("fn", fn)
            raise
        finally:
            open_timings.pop()
        if len(streams) > 1:
            gather(streams)
        pair.stop(queue)
        elapsed = pair.elapsed_ms()
    finally:
        spare.pairs.append(pair)
    if not 0 <= elapsed < inf:
        raise impossible_time(device, elapsed)
    return result, elapsed


def time(label: str, device: Device, fn: Callable[[], T]) -> T:
    """Like `timed`, but prints `[label] 1.234 ms` and returns only the result."""
    result, elapsed = timed(device, fn)
    print(f"[{printable(label)}] {elapsed:.3f} ms")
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
    print(f"[{printable(label)}] {elapsed:.3f} ms (CPU)")
    return result
