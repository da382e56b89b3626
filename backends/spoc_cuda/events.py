"""`EVENT` and `EVENT_PAIR` over CUDA events."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cuda.bindings import driver as cu

from spoc_cuda.driver import Driver, call, error_for

if TYPE_CHECKING:
    from spoc_cuda.queue import Queue


class Event:
    def __init__(self, driver: Driver, *, timing: bool) -> None:
        self.device = driver.info
        self._driver = driver
        flags = cu.CUevent_flags.CU_EVENT_DEFAULT if timing else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = driver.call(cu.cuEventCreate, flags)

    def record(self, queue: Queue) -> None:
        self._driver.call(cu.cuEventRecord, self.handle, queue.stream)

    def is_done(self) -> bool:
        (status,) = cu.cuEventQuery(self.handle)
        if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise error_for(status, "cuEventQuery")
        return not status

    def synchronize(self) -> None:
        call(cu.cuEventSynchronize, self.handle)

    def destroy(self) -> None:
        self._driver.call(cu.cuEventDestroy, self.handle)


class EventPair:
    def __init__(self, driver: Driver) -> None:
        self.device = driver.info
        self._call = driver.call
        self._start = Event(driver, timing=True)
        self._stop = Event(driver, timing=True)

    def start(self, queue: Queue) -> Event:
        self._call(cu.cuEventRecord, self._start.handle, queue.stream)
        return self._start

    def stop(self, queue: Queue) -> None:
        self._call(cu.cuEventRecord, self._stop.handle, queue.stream)

    def is_done(self) -> bool:
        return self._stop.is_done()

    def elapsed_ms(self) -> float:
        call(cu.cuEventSynchronize, self._stop.handle)
        elapsed: float = call(cu.cuEventElapsedTime, self._start.handle, self._stop.handle)
        return elapsed

    def destroy(self) -> None:
        self._start.destroy()
        self._stop.destroy()
