"""`record_profile`: keeps the events of a `with` block as a profile."""

import contextlib
import math
import time
from collections.abc import Iterator

from spoc import checks
from spoc.errors import EventNotRecordedError
from spoc.profiling.collector import MAX_EVENTS, Collector
from spoc.profiling.listening import AFTER_FAILURE_TIMEOUT_SECS, listen, stop_listening
from spoc.profiling.profile import Profile


class Recording:
    """What `record_profile` gives its `with` block. It holds the profile once the block has ended."""

    def __init__(self) -> None:
        self._profile: Profile | None = None

    @property
    def profile(self) -> Profile:
        """The finished profile. Reading it inside the block raises `EventNotRecordedError`."""
        if self._profile is None:
            raise EventNotRecordedError("The profile is still being recorded. Read it after the `with` block.")
        return self._profile


@contextlib.contextmanager
def record_profile(*, max_events: int = MAX_EVENTS, cupti: bool = True) -> Iterator[Recording]:
    """Records the kernels, copies and spans of all threads. The end of the block waits for the devices.

    With CUPTI it sees other libraries' work too; `cupti=False` leaves that free for another tool. Events past
    `max_events` are counted, and left out of the timeline.
    """
    collector = Collector(checks.whole_number("max_events", max_events, 0))
    recording = Recording()
    notes = listen(collector.add, cupti)
    collector.began_ns = time.perf_counter_ns()
    timeout_secs = AFTER_FAILURE_TIMEOUT_SECS
    try:
        yield recording
        timeout_secs = math.inf
    finally:
        try:
            stop_listening(collector.add, timeout_secs)
        finally:
            recording._profile = collector.finish(notes)
