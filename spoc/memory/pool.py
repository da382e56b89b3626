"""Keeps freed allocations for reuse, since a driver's own allocation and freeing make the host wait.

A block keeps its history of accesses from one owner to the next, so reuse is ordered like any write.
"""

from __future__ import annotations

import gc
import sys
from collections import deque

from attrs import Factory, frozen

from spoc.checks import format_bytes
from spoc.device import Device, Stream, release_quietly, require_device
from spoc.errors import OutOfMemoryError
from spoc.memory.ordering import History, Use, wait_on_host
from spoc.protocol import MEMORY

_MOST_CACHED = 1 << 30


@frozen(eq=False)
class Block:
    memory: MEMORY
    num_bytes: int
    history: History = Factory(History)


class Lease:
    """Holds a block for as long as any view of it lives."""

    __slots__ = ("_pool", "block")

    def __init__(self, pool: Pool, block: Block) -> None:
        self._pool, self.block = pool, block

    def __del__(self, is_finalizing=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
        if not is_finalizing():
            self._pool.give_back(self.block)


def check_fits(device: Device, num_bytes: int, what: str = "A buffer") -> None:
    if num_bytes > device.info.max_allocation:
        raise OutOfMemoryError(
            f"{what} of {format_bytes(num_bytes)} does not fit on {device.id}, where one allocation is "
            f"limited to {format_bytes(device.info.max_allocation)}. Use a smaller size."
        )


class Pool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._limit = min(_MOST_CACHED, device.info.total_memory // 16)
        self._cached: dict[int, list[Block]] = {}
        self.cached_bytes = 0
        self.held_bytes = 0
        # The collector can call `give_back` in the middle of anything, so it only appends here.
        self._returned: deque[Block] = deque()
        self._settling = False

    def lease(self, num_bytes: int, stream: Stream) -> Lease:
        check_fits(self._device, num_bytes)
        if num_bytes <= self._limit:
            # Sizes are rounded up by an eighth at most, so that near sizes share blocks.
            step = max(256, 1 << max(num_bytes.bit_length() - 4, 0))
            num_bytes = min(-(-num_bytes // step) * step, self._device.info.max_allocation)
        with self._device._lock:
            self._settle()
            self._settling = True
            try:
                block = self._reuse(num_bytes, stream)
            finally:
                self._settling = False
            lease = Lease(self, block or self._allocate_or_make_room(num_bytes))
        if stream._is_capturing():  # the graph will use this memory each time that it is replayed
            stream._captured_memory.append(lease)
        return lease

    def give_back(self, block: Block) -> None:
        self._returned.append(block)
        release_quietly(self._settle_if_free)

    def release_cached(self) -> None:
        with self._device._lock:
            self._settle(limit=0)

    def _settle_if_free(self) -> None:
        if self._device._lock.acquire(blocking=False):
            try:
                self._settle()
            finally:
                self._device._lock.release()

    def _settle(self, limit: int | None = None) -> None:
        if self._settling:
            return
        self._settling = True
        try:
            while self._returned:
                block = self._returned.popleft()
                if block.num_bytes > self._limit:
                    self._free(block)
                else:
                    # Moved to the end, so that the size used longest ago is the first to go.
                    self._cached[block.num_bytes] = blocks = self._cached.pop(block.num_bytes, [])
                    blocks.append(block)
                    self.cached_bytes += block.num_bytes
            while self.cached_bytes > (self._limit if limit is None else limit):
                self._free(self._take(next(iter(self._cached)), 0))
        finally:
            self._settling = False

    def _reuse(self, num_bytes: int, stream: Stream) -> Block | None:
        blocks = self._cached.get(num_bytes, [])
        # A block that is busy on another stream would make this one wait for unrelated work.
        for index in range(len(blocks) - 1, -1, -1):
            if blocks[index].history.is_clear_for(stream):
                return self._take(num_bytes, index)
        return None

    def _take(self, num_bytes: int, index: int) -> Block:
        block = self._cached[num_bytes].pop(index)
        if not self._cached[num_bytes]:
            del self._cached[num_bytes]
        self.cached_bytes -= num_bytes
        return block

    def _free(self, block: Block) -> None:
        wait_on_host(self._device, block.history, 0, block.num_bytes, Use.WRITE)
        block.memory.free()
        self.held_bytes -= block.num_bytes

    def _allocate_or_make_room(self, num_bytes: int) -> Block:
        try:
            return self._allocate(num_bytes)
        except OutOfMemoryError:
            gc.collect()
            self._settle(limit=0)
        try:
            return self._allocate(num_bytes)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{self._device.id} has no room for {format_bytes(num_bytes)}: of its "
                f"{format_bytes(self._device.info.total_memory)}, this process's buffers hold "
                f"{format_bytes(self.held_bytes)}. Free some buffers, or use a smaller size."
            ) from error

    def _allocate(self, num_bytes: int) -> Block:
        # Drivers that allocate lazily would accept this, and fail in some later command.
        if self.held_bytes + num_bytes > self._device.info.total_memory:
            raise OutOfMemoryError
        block = Block(self._device._context.allocate(num_bytes), num_bytes)
        self.held_bytes += num_bytes
        return block


def release_cached_memory(device: Device) -> None:
    """Returns to the driver the memory that spoc keeps for reuse (1 GiB at most)."""
    require_device(device)._part(Pool).release_cached()
