"""How far a driver's timestamps can be trusted, found by trying them once.

On some drivers markers read zero, throw, or are stamped when queued and not when reached. Apple's clock
can count ticks of 125/3 ns in place of nanoseconds.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl

from spoc.errors import DeviceError
from spoc_opencl.driver import Driver

APPLES_TICKS_NS = (1.0, 125 / 3)
# More than one, since a busy host can make a wrong stamp look right.
_PAUSES_SECS = (0.001, 0.002, 0.004)

Stamper = Callable[[Any], Any]


def choose_tick(device_ticks: int, least_ns: int, most_ns: int, ticks: tuple[float, ...]) -> float | None:
    """The tick that makes a device's reading agree with the host's bounds on it, if any does."""
    return next((tick for tick in ticks if 0.9 * least_ns <= device_ticks * tick <= 1.1 * most_ns), None)


class Clock:
    """A device's clock: which command gives a true timestamp, and how long a tick is. Both are found on first use."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def stamp(self) -> Stamper:
        """Queues a command whose end marks that moment."""
        return self._calibration[0]

    @functools.cached_property
    def tick_ns(self) -> float:
        return self._calibration[1]

    @functools.cached_property
    def _calibration(self) -> tuple[Stamper, float]:
        queue = self._driver.create_queue()
        word = cl.Buffer(self._driver.context, cl.mem_flags.READ_WRITE, 4)

        def tiny_command(queue: Any) -> Any:
            return cl.enqueue_fill_buffer(queue, word, np.uint32(0), 0, 4)

        for stamp in (cl.enqueue_marker, tiny_command):
            try:
                tick, *others = {self._try(queue, stamp, pause) for pause in _PAUSES_SECS}
            except cl.Error:
                continue
            if tick is not None and not others:
                return stamp, tick
        raise DeviceError(
            f"The clock of {self._driver.info.id} disagrees with the host's, so its times cannot be trusted. "
            "Update the driver, or time on the host with spoc.cpu_timed."
        )

    def _try(self, queue: Any, stamp: Stamper, pause_secs: float) -> float | None:
        before = time.perf_counter_ns()
        first = stamp(queue)
        first.wait()
        stamped = time.perf_counter_ns()
        # The second stamp waits behind a gate, which exposes a driver that stamps on queueing.
        gate = cl.UserEvent(self._driver.context)
        try:
            cl.enqueue_barrier(queue, wait_for=[gate])
            second = stamp(queue)
            queue.flush()
            time.sleep(pause_secs)
            opened = time.perf_counter_ns()
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        second.wait()
        after = time.perf_counter_ns()
        ticks = APPLES_TICKS_NS if self._driver.info.platform == "Apple" else (1.0,)
        return choose_tick(second.profile.end - first.profile.end, opened - stamped, after - before, ticks)
