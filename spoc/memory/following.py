"""Follows a timed function onto the other streams that it uses."""

import threading
from collections.abc import Callable

from spoc.device import Stream
from spoc.protocol import EVENT


class _Timings(threading.local):
    """The timings that are in progress in each thread."""

    def __init__(self) -> None:
        # For each timing in progress: its start; its streams, the first being the one that it runs on;
        # and what else to do with a new one.
        self.open: list[tuple[EVENT, list[Stream], Callable[[Stream], None] | None]] = []


timings = _Timings()


def follow(stream: Stream) -> None:
    """Adds a stream that is about to be used to this thread's timings in progress."""
    for start, streams, on_new_stream in timings.open:
        if stream.device is streams[0].device and stream not in streams:
            stream._queue.wait(start)  # or its work could run before the clock starts
            streams.append(stream)
            if on_new_stream:
                on_new_stream(stream)


def gather(streams: list[Stream]) -> None:
    """Makes the first stream wait for the others."""
    for stream in streams[1:]:
        stream.device._order_after(stream._queue, streams[0]._queue)
