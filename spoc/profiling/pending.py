"""Commands that are being timed. They are read in batches, once done, for the statistics and for profiles."""

import contextlib
import itertools
import math
import threading
from typing import Any, TypeAlias

import numpy as np

from spoc.device import Device
from spoc.errors import SpocError
from spoc.profiling import feed, tallies
from spoc.profiling.batch import Batch, Kind, Label, Track, columns, numbered
from spoc.profiling.clock import DeviceClock
from spoc.profiling.timers import SparePairs
from spoc.protocol import EVENT

Command: TypeAlias = tuple[str, tuple[Device, int], Any, EVENT | None, bool, tuple[Track, int, int] | None]
"""Its name; its stream; a `COMMAND`, or an `EVENT_PAIR` and then its start; whether the statistics count it;
and for a profile, the thread and times of the call. A plain tuple, since a launch pays for making it."""

_BATCH = 128
# The newest few are left for the next look, as they are seldom done yet.
_LEFT = 16
# Ample for another thread to pass on what it has taken, unless it is waiting for the device.
_TURN_SECS = 1.0
_COPIES = ("copy to host", "copy to device", "copy on device", "fill")

commands: list[Command] = []
next_look = _BATCH
# Held while commands are read, which can mean waiting. Launches never wait for it.
_reading = threading.Lock()
_call_ids = itertools.count(1)


def read_older() -> None:
    global next_look
    if _reading.acquire(blocking=False):
        try:
            while (count := min(len(commands) - _LEFT, _BATCH)) > 0 and _are_done(commands[:count]):
                _read(count)
        finally:
            next_look = len(commands) + _BATCH
            _reading.release()


def read_all() -> None:
    """Waits for them."""
    global next_look
    with _reading:
        next_look = _BATCH
        _read(len(commands))


def read_finished(*, pairs_too: bool = True) -> None:
    """Never waits for the device. Asking after an event pair can spoil a graph that another thread is capturing."""
    # With no commands yet the program may still fork, and the lock must be free then.
    if (commands or _reading.locked()) and _reading.acquire(timeout=_TURN_SECS):
        try:
            finished = itertools.takewhile(lambda c: (pairs_too or c[3] is None) and _is_over(c), commands.copy())
            with contextlib.suppress(SpocError):  # they count as lost, and the program meets the fault itself
                _read(sum(1 for _ in finished))
        finally:
            _reading.release()


def _is_over(command: Command) -> bool:
    try:
        return bool(command[2].is_done())
    except SpocError:
        return True


def _are_done(some: list[Command]) -> bool:
    last_of_stream = {command[1]: command for command in some}
    return all(command[2].is_done() for command in last_of_stream.values())


def _read(count: int) -> None:
    by_device: dict[Device, list[Command]] = {}
    for command in commands[:count]:
        by_device.setdefault(command[1][0], []).append(command)
    del commands[:count]
    failure = None
    for device, taken in by_device.items():
        try:
            _read_device(device, taken)
        except SpocError as error:
            feed.send(Batch([], [], lost=sum(command[5] is not None for command in taken)))
            failure = error
    if failure:
        raise failure


def _read_device(device: Device, taken: list[Command]) -> None:
    names, _, timings, starts, are_counted, calls = zip(*taken, strict=True)
    are_pairs = starts[0] is not None
    if are_pairs:
        times_ms = [pair.elapsed_ms() for pair in timings]
    else:
        intervals = [timing.interval_ns() for timing in timings]
        times_ms = [(end - start) / 1e6 for start, end in intervals]
    # A driver's impossible reading would spoil every figure.
    sound = [at for at, ms in enumerate(times_ms) if 0 <= ms < math.inf]
    tallies.count([(names[at], times_ms[at]) for at in sound if are_counted[at]])

    spare = list(timings) if are_pairs else []
    if feed.sinks:
        fed = [at for at in sound if calls[at]]
        if lost := len(calls) - calls.count(None) - len(fed):
            feed.send(Batch([], [], lost=lost))
        if fed:
            clock = device._part(DeviceClock)
            if are_pairs:
                on_device = clock.since_anchor(spare.pop(fed[0]), [starts[at] for at in fed])
            else:
                on_device = clock.since_zero([intervals[at][0] for at in fed])
            _send(device, [taken[at] for at in fed], on_device, np.array(times_ms)[fed] * 1e6)
    if spare:
        device._part(SparePairs).give_back(*spare)


def _send(device: Device, fed: list[Command], on_device: Any, durations: Any) -> None:
    each_name, each_stream, timings, _, _, calls = zip(*fed, strict=True)
    each_thread, called, returned = zip(*calls, strict=True)
    called_ns = np.array(called, np.float64)
    call_durations = np.array(returned, np.float64) - called_ns
    clock, quickest = device._part(DeviceClock), int(call_durations.argmin())
    clock.learn_from(timings[quickest], called[quickest], returned[quickest])
    starts = clock.on_host(on_device, durations, called_ns)

    names, name_at = numbered(each_name)
    streams, stream_at = numbered(each_stream)
    threads, thread_at = numbered(each_thread)
    labels = [Label(Kind.COPY if name in _COPIES else Kind.KERNEL, name, device.id) for name in names]
    tracks = [Track(device.id, number, f"Stream {number}" if number else "Default stream") for _, number in streams]
    # Negative, to stay clear of the ids in a driver's own trace.
    ids = -np.fromiter(itertools.islice(_call_ids, len(fed)), np.float64)
    slices = columns(name_at, stream_at, starts, durations, ids)
    feed.send(
        Batch(labels, tracks + threads, slices, columns(ids, np.add(thread_at, len(tracks)), called_ns, call_durations))
    )
