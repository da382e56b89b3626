"""An in-order OpenCL queue and the commands that it takes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from spoc.protocol import Dim3, HostBytes
from spoc_opencl.clock import Clock
from spoc_opencl.driver import Driver, translating
from spoc_opencl.events import Command, Event, has_ended
from spoc_opencl.function import Function
from spoc_opencl.memory import BufferRegion

# Small uploads go from a private copy, so that the host need not wait for the queue.
_LARGEST_STAGED_UPLOAD = 1 << 20
_MOST_STAGED_UPLOADS = 64


class Queue:
    def __init__(self, driver: Driver, clock: Clock, on_destroy: Callable[[Queue], None]) -> None:
        self.handle = driver.create_queue()
        self._clock = clock
        self._on_destroy = on_destroy
        self._last: Any = None
        self._collected: list[Any] | None = None
        self._staged: deque[tuple[Any, HostBytes]] = deque()

    def _queued(self, event: Any) -> None:
        self._last = event
        self.handle.flush()
        if self._collected is not None:
            self._collected.append(self.last_command())

    def collect_commands(self, into: list[Any] | None) -> None:
        self._collected = into

    def last_command(self) -> Command:
        return Command(self._last, self._clock)

    @translating
    def launch(self, function: Function, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[Any]) -> None:
        kernel = function.prepare(args, shared_bytes)
        items = (grid[0] * block[0], grid[1] * block[1], grid[2] * block[2])
        self._queued(cl.enqueue_nd_range_kernel(self.handle, kernel, items, block))

    @translating
    def upload(self, target: Any, source: HostBytes) -> None:
        while self._staged and has_ended(self._staged[0][0]):
            self._staged.popleft()
        staged = source.nbytes <= _LARGEST_STAGED_UPLOAD and len(self._staged) < _MOST_STAGED_UPLOADS
        if staged or not source.flags.writeable:  # pyopencl wraps only writable arrays as SVM
            source = source.copy()
        if isinstance(target, BufferRegion):
            event = cl.enqueue_copy(
                self.handle, target.buffer, source, dst_offset=target.offset, is_blocking=not staged
            )
        else:
            event = cl.enqueue_copy(self.handle, target, source, is_blocking=not staged)
        if staged:
            self._staged.append((event, source))
        self._queued(event)

    @translating
    def download(self, target: HostBytes, source: Any) -> None:
        if isinstance(source, BufferRegion):
            self._queued(cl.enqueue_copy(self.handle, target, source.buffer, src_offset=source.offset))
        else:
            self._queued(cl.enqueue_copy(self.handle, target, source))

    @translating
    def copy(self, target: Any, source: Any, num_bytes: int) -> None:
        if isinstance(target, BufferRegion):
            offsets = {"dst_offset": target.offset, "src_offset": source.offset}
            self._queued(cl.enqueue_copy(self.handle, target.buffer, source.buffer, byte_count=num_bytes, **offsets))
        else:
            self._queued(cl.enqueue_copy(self.handle, target, source, is_blocking=False))

    @translating
    def fill(self, target: Any, byte: int, num_bytes: int) -> None:
        # Some drivers copy the pattern one repeat at a time, so it is made as wide as the range allows.
        start = target.offset if isinstance(target, BufferRegion) else target.svm_ptr
        width = next(w for w in (128, 16, 4, 1) if (start | num_bytes) % w == 0)
        pattern = np.full(width, byte, np.uint8)
        if isinstance(target, BufferRegion):
            self._queued(cl.enqueue_fill_buffer(self.handle, target.buffer, pattern, target.offset, num_bytes))
        else:
            self._queued(cl.enqueue_svm_memfill(self.handle, target, pattern, num_bytes))

    @translating
    def wait(self, event: Event) -> None:
        cl.enqueue_barrier(self.handle, wait_for=[event.handle])

    @translating
    def synchronize(self) -> None:
        self.handle.finish()

    def destroy(self) -> None:
        self._on_destroy(self)
        self.synchronize()  # staged uploads still read their host copies
