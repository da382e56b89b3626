"""Passes events to the profiles that are being recorded. With none, nothing here runs."""

import threading
import time
from collections.abc import Callable

import numpy as np

from spoc.abilities import Traced
from spoc.profiling.batch import RECORDED_TRACK, Batch, Kind, Label, Track, columns, numbered

Sink = Callable[[Batch], None]

_BATCH = 256

sinks: list[Sink] = []
traced_backends: set[str] = set()
"""Those whose driver reports every command itself."""
hidden_kernels = {"spoc_hold"}
"""spoc's own instruments, which a driver's trace sees too."""

_host_slices: list[tuple[Label, Track, float, float]] = []
_taking = threading.Lock()


class _ThisThread(threading.local):
    """The timeline track of each host thread."""

    def __init__(self) -> None:
        self.track = Track("", threading.get_native_id(), threading.current_thread().name)


this_thread = _ThisThread()


def send(batch: Batch) -> None:
    for sink in sinks.copy():
        sink(batch)


def add_host_slice(label: Label, track: Track, start_ns: float, duration_ns: float) -> None:
    _host_slices.append((label, track, start_ns, duration_ns))
    if len(_host_slices) >= _BATCH:
        send_host_slices()


def add_recorded(name: str, time_ms: float) -> None:
    """Only its length is known, so it is taken to have just ended."""
    add_host_slice(Label(Kind.RECORDED, name), RECORDED_TRACK, time.perf_counter_ns() - time_ms * 1e6, time_ms * 1e6)


def send_host_slices() -> None:
    with _taking:
        taken = _host_slices.copy()
        del _host_slices[: len(taken)]
    if taken:
        each_label, each_track, starts, durations = zip(*taken, strict=True)
        (labels, label_at) = numbered(each_label)
        (tracks, track_at) = numbered(each_track)
        send(Batch(labels, tracks, columns(label_at, track_at, starts, durations, 0)))


def send_traced(backend: str, traced: Traced) -> None:
    is_hidden = np.array([name in hidden_kernels for name, _ in traced.names], bool)
    name, device, stream, start, end, call = traced.commands[~is_hidden[traced.commands[:, 0]]].T
    label_keys, label_at = np.unique(device << 32 | name, return_inverse=True)
    stream_keys, stream_at = np.unique(device << 32 | stream, return_inverse=True)
    labels = []
    for index, at in (divmod(key, 1 << 32) for key in label_keys.tolist()):
        text, is_kernel = traced.names[at]
        labels.append(Label(Kind.KERNEL if is_kernel else Kind.COPY, text, f"{backend}:{index}"))
    streams = (divmod(key, 1 << 32) for key in stream_keys.tolist())
    tracks = [Track(f"{backend}:{index}", number, f"Stream {number}") for index, number in streams]

    call_id, thread, called, returned = traced.calls.T
    threads, thread_at = np.unique(thread, return_inverse=True)
    calls = columns(call_id, thread_at + len(tracks), called, returned - called)
    titles = {thread.native_id: thread.name for thread in threading.enumerate()}
    tracks += [Track("", number, titles.get(number, "")) for number in threads.tolist()]
    send(Batch(labels, tracks, columns(label_at, stream_at, start, end - start, call), calls, traced.lost))
