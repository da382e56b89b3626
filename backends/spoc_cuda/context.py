"""One open CUDA device: the source of its queues, events, memory and functions."""

from cuda.bindings import driver as cu

from spoc.protocol import Binary
from spoc_cuda.discovery import list_devices
from spoc_cuda.driver import Driver
from spoc_cuda.events import Event, EventPair
from spoc_cuda.function import Function
from spoc_cuda.memory import Memory
from spoc_cuda.queue import Queue


class Context:
    def __init__(self, index: int) -> None:
        self._driver = Driver(list_devices()[index], index)

    def default_queue(self) -> Queue:
        # The legacy stream is also PyTorch's and CuPy's default, so their work is ordered with ours.
        return Queue(self._driver, cu.CUstream(cu.CU_STREAM_LEGACY), owned=False)

    def create_queue(self) -> Queue:
        stream = self._driver.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return Queue(self._driver, stream, owned=True)

    def create_event(self) -> Event:
        return Event(self._driver, timing=False)

    def create_event_pair(self) -> EventPair:
        return EventPair(self._driver)

    def allocate(self, num_bytes: int) -> Memory:
        return Memory(self._driver, num_bytes)

    def load(self, binary: Binary, source: str) -> Function:
        return Function(self._driver, binary)

    def synchronize(self) -> None:
        self._driver.call(cu.cuCtxSynchronize)


def create_context(index: int) -> Context:
    return Context(index)
