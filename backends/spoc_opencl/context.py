"""One open OpenCL device: the source of its queues, events, memory and functions."""

from spoc.protocol import Binary
from spoc_opencl.clock import Clock
from spoc_opencl.driver import open_driver, translating
from spoc_opencl.events import Event, EventPair
from spoc_opencl.function import Function
from spoc_opencl.hold import Hold
from spoc_opencl.memory import BufferMemory, SharedVirtualMemory
from spoc_opencl.queue import Queue


class Context:
    def __init__(self, index: int) -> None:
        self._driver = open_driver(index)
        self._clock = Clock(self._driver)
        self._queues: set[Queue] = set()

    @translating
    def create_queue(self) -> Queue:
        queue = Queue(self._driver, self._clock, on_destroy=self._queues.discard)
        self._queues.add(queue)
        return queue

    default_queue = create_queue

    @translating
    def create_event(self, *, timing: bool = False) -> Event:
        return Event(self._driver.info, self._clock if timing else None)

    @translating
    def create_event_pair(self) -> EventPair:
        return EventPair(self._driver.info, self._clock)

    @translating
    def allocate(self, num_bytes: int) -> SharedVirtualMemory | BufferMemory:
        kind = SharedVirtualMemory if self._driver.has_svm else BufferMemory
        return kind(self._driver, num_bytes)

    @translating
    def load(self, binary: Binary, source: str) -> Function:
        return Function(self._driver, binary, source)

    def create_hold(self) -> Hold:
        return Hold(self._driver)

    def synchronize(self) -> None:
        for queue in self._queues.copy():
            queue.synchronize()


def create_context(index: int) -> Context:
    return Context(index)
