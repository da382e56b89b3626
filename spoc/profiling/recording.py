"""The profiling switch. While it is on, every launch and copy is timed, without making the host wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

from spoc import checks
from spoc.abilities import COMMAND
from spoc.device import Stream
from spoc.profiling import statistics
from spoc.profiling.timers import SparePairs
from spoc.protocol import EVENT_PAIR

T = TypeVar("T")

_switch = threading.Lock()
# One stack for all threads: whichever scope ends last restores the state from before the first.
_earlier_states: list[bool] = []


class _TimedByDriver:
    def __init__(self, command: COMMAND) -> None:
        self._command = command
        self.is_done = command.is_done

    def take_ms(self) -> float:
        start, end = self._command.interval_ns()
        return (end - start) / 1e6


class _TimedByPair:
    def __init__(self, pair: EVENT_PAIR, spare: SparePairs) -> None:
        self._pair, self._spare = pair, spare
        self.is_done = pair.is_done

    def take_ms(self) -> float:
        try:
            return self._pair.elapsed_ms()
        finally:
            self._spare.give_back(self._pair)


def _record(stream: Stream, name: str, command: Callable[..., None], args: tuple[Any, ...]) -> None:
    queue = stream._queue
    if stream._is_capturing():  # the command does not run now
        command(*args)
        return
    if last_command := getattr(queue, "last_command", None):
        command(*args)
        statistics.add_pending(name, _TimedByDriver(last_command()))
        return
    spare = stream.device._part(SparePairs)
    pair = spare.take()
    try:
        pair.start(queue)
        command(*args)
        pair.stop(queue)
    except BaseException:
        spare.give_back(pair)
        raise
    statistics.add_pending(name, _TimedByPair(pair, spare))


def enable() -> None:
    """Turns profiling on, in all threads."""
    Stream._recorder = _record


def disable() -> None:
    """Turns profiling off. The statistics stay."""
    Stream._recorder = None


def is_enabled() -> bool:
    return Stream._recorder is not None


@contextlib.contextmanager
def _profiling() -> Iterator[None]:
    with _switch:
        _earlier_states.append(is_enabled())
        enable()
    try:
        yield
    finally:
        with _switch:
            (enable if _earlier_states.pop() else disable)()


@overload
def with_profiling() -> contextlib.AbstractContextManager[None]: ...
@overload
def with_profiling(fn: Callable[[], T]) -> T: ...
def with_profiling(fn: Callable[[], T] | None = None) -> T | contextlib.AbstractContextManager[None]:
    """Profiling is on during `fn`, or inside a `with` block. The earlier state returns afterwards."""
    if fn is None:
        return _profiling()
    checks.function("fn", fn)
    with _profiling():
        return fn()
