"""Holds a queue behind a user event. A thread opens it at the limit: pyopencl waits without the GIL."""

import threading
import time
from typing import Any

import pyopencl as cl

from spoc_opencl.driver import Driver, translating
from spoc_opencl.queue import Queue

_IDLE_SECS = 0.1


class Hold:
    """A `HOLD` that blocks a queue on a user event. A watchdog thread completes the event at the time limit."""

    def __init__(self, driver: Driver) -> None:
        self._context = driver.context
        self._changed = threading.Condition()
        self._gate: Any = None
        self._deadline = 0.0
        self._next_look: float | None = None  # None while no watchdog runs
        self._gave_up = False

    @translating
    def begin(self, queue: Queue, limit_ms: float) -> None:
        with self._changed:
            self._open()
            self._gate = cl.UserEvent(self._context)
            self._gave_up = False
            self._deadline = time.monotonic() + limit_ms / 1000
            if self._next_look is None:
                self._next_look = self._deadline
                threading.Thread(target=self._watch, name="spoc hold", daemon=True).start()
            elif self._next_look > self._deadline:  # otherwise it sleeps on, and leaves the cores alone
                self._changed.notify()
            cl.enqueue_barrier(queue.handle, wait_for=[self._gate])

    @translating
    def release(self) -> None:
        with self._changed:
            self._open()

    def gave_up(self) -> bool:
        return self._gave_up

    def _open(self) -> None:
        gate, self._gate = self._gate, None
        if gate is not None:
            gate.set_status(cl.command_execution_status.COMPLETE)

    def _watch(self) -> None:
        with self._changed:
            while self._gate is not None or time.monotonic() < self._deadline + _IDLE_SECS:
                now = time.monotonic()
                if self._gate is not None and now >= self._deadline:
                    self._gave_up = True
                    self._open()
                self._next_look = self._deadline if self._gate is not None else now + _IDLE_SECS
                self._changed.wait(self._next_look - now)
            self._next_look = None
