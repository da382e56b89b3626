"""A workload's buffers on the device, each between two guard zones."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spoc.checking.checksum import checksum
from spoc.checking.outputs import poison_byte
from spoc.device import Device
from spoc.memory import Buffer, empty, to_device
from spoc.memory.buffer import as_bytes
from spoc.memory.dtypes import is_floating
from spoc.memory.raw import fill_bytes, view_at
from spoc.tuning.messages import KernelWorkload, Output

_GUARD_BYTES = 16 << 10


class _Guarded:
    """One argument's buffer, between two guard zones whose known pattern shows a write out of bounds."""

    def __init__(self, device: Device, value: NDArray[Any] | Output, offset: int, seed: int) -> None:
        self._value = value
        dtype = np.dtype(value.dtype)
        start = _GUARD_BYTES + offset
        num_bytes = int(np.prod(value.shape)) * dtype.itemsize
        whole = empty(device, start + num_bytes + _GUARD_BYTES, "uint8")
        self.buffer = view_at(whole, start, value.shape, dtype)
        self._zones = whole[offset:start], whole[start + num_bytes :]
        # Ordinary values that differ by buffer, so that `y[n] += x[n]` and `y[n] = x[n]` both show.
        rng = np.random.default_rng(seed)
        noise = (
            rng.uniform(100, 200, _GUARD_BYTES).astype(dtype)
            if is_floating(dtype)
            else rng.integers(1, 256, _GUARD_BYTES, np.uint8)
        )
        self._pattern = as_bytes(noise)[:_GUARD_BYTES]
        self._pristine: Buffer | None = None
        self.upload()

    def upload(self) -> None:
        self._pristine = None
        for zone in self._zones:
            zone.copy_from(self._pattern)
        if not isinstance(self._value, Output):
            self.buffer.copy_from(self._value)
            self._checksum = checksum(self.buffer)

    def restore(self, *, poison: bool) -> None:
        if not isinstance(self._value, Output):
            if self._pristine is None:
                self._pristine = to_device(self.buffer.device, self._value)
            self.buffer.copy_from(self._pristine)
        elif poison:
            fill_bytes(self.buffer, poison_byte(self.buffer.dtype), self.buffer.stream)

    def overrun(self) -> str | None:
        before, after = (np.flatnonzero(zone.numpy() != self._pattern) for zone in self._zones)
        size = self.buffer.dtype.itemsize
        if after.size:
            return f"past its end, at element {self.buffer.size + int(after[0]) // size} of {self.buffer.size}"
        return f"before its start, at element {(int(before[-1]) - _GUARD_BYTES) // size}" if before.size else None

    def is_intact(self) -> bool:
        return isinstance(self._value, Output) or checksum(self.buffer) == self._checksum


class GuardedBuffers:
    """A workload's arguments on the device. It restores them between runs, and finds stray writes."""

    def __init__(self, device: Device, workload: KernelWorkload) -> None:
        self._guarded: dict[int, _Guarded] = {}
        by_identity: dict[int, _Guarded] = {}
        for position, value in enumerate(workload.args):
            if isinstance(value, Output) or (isinstance(value, np.ndarray) and value.ndim):
                if id(value) not in by_identity:
                    by_identity[id(value)] = _Guarded(device, value, workload.offsets.get(position, 0), position)
                self._guarded[position] = by_identity[id(value)]
        self.args = [self._guarded[at].buffer if at in self._guarded else v for at, v in enumerate(workload.args)]
        self.buffer_positions = frozenset(self._guarded)

    def restore(self, positions: Iterable[int], *, poison: bool) -> None:
        for position in positions:
            self._guarded[position].restore(poison=poison)

    def overrun(self) -> str | None:
        found = ((position, guarded.overrun()) for position, guarded in self._guarded.items())
        return next((f"It wrote to argument {position} {where}." for position, where in found if where), None)

    def repair(self, written: Iterable[int]) -> bool:
        """Uploads all buffers again if a stray write changed one that is only read. Returns whether it did."""
        restored = [self._guarded[position] for position in written]
        was_damaged = not all(guarded in restored or guarded.is_intact() for guarded in self._guarded.values())
        if was_damaged:
            for guarded in self._guarded.values():
                guarded.upload()
        return was_damaged
