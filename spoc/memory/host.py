"""Buffers that the host reaches in place, and guards over host memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spoc.device import Stream, stream_for
from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.memory.buffer import Buffer, as_bytes
from spoc.memory.guards import SyncOnDrop
from spoc.memory.ordering import Use, touch
from spoc.memory.pool import MemoryKind
from spoc.memory.sharing import host_access
from spoc.protocol import HostBytes

Guard = contextlib.AbstractContextManager[NDArray[Any]]


class HostBuffer(Buffer):
    """A buffer in pinned or unified memory, which the host can read and write in place."""

    __slots__ = ()

    def stream_synced_slice(self, stream: Any = None) -> Guard:
        """A read-only NumPy view, for a `with` block. Entering waits for the device's writes.

        Work that the block queues on `stream` counts as a read, which later writes wait for.
        """
        return self._lend_to_host(stream_for(self.device, stream), Use.READ)

    def stream_synced_mut_slice(self, stream: Any = None) -> Guard:
        """A writable view. Entering also waits for the device's reads."""
        self._require_writable()
        return self._lend_to_host(stream_for(self.device, stream), Use.WRITE)

    @contextlib.contextmanager
    def _lend_to_host(self, stream: Stream, use: Use) -> Iterator[NDArray[Any]]:
        with SyncOnDrop(lambda: touch(stream, self, use)), host_access(self, use) as array:
            yield array

    def _download(self, target: HostBytes, stream: Stream) -> None:
        with host_access(self, Use.READ) as array:
            target[:] = as_bytes(array)

    def _upload(self, source: HostBytes, stream: Stream) -> None:
        with host_access(self, Use.WRITE) as array:
            as_bytes(array)[:] = source

    def _fill_bytes(self, byte: int, stream: Stream, name: str | None = "fill") -> None:
        if self._kind is not MemoryKind.PINNED:
            super()._fill_bytes(byte, stream, name)
            return
        with host_access(self, Use.WRITE) as array:
            as_bytes(array)[:] = byte


@contextlib.contextmanager
def _synced_after(array: NDArray[Any], stream: Any) -> Iterator[NDArray[Any]]:
    """A plain array keeps no history, so whatever was queued with it must end before the block does."""
    with SyncOnDrop.sync_stream(stream):
        yield array


def _require_array(host: Any) -> NDArray[Any]:
    if not isinstance(host, np.ndarray):
        raise ArgumentTypeError(
            f"Expected a NumPy array, or a pinned or unified buffer, not {host!r}. For device memory, use .numpy()."
        )
    return host


def stream_synced_slice(host: HostBuffer | NDArray[Any], stream: Any) -> Guard:
    """A read-only NumPy view of a `HostBuffer` or an array, for a `with` block.

    For a buffer, entering waits for the device's writes. For a plain array, leaving waits for `stream`.
    """
    if isinstance(host, HostBuffer):
        return host.stream_synced_slice(stream)
    view = _require_array(host).view()
    view.flags.writeable = False
    return _synced_after(view, stream)


def stream_synced_mut_slice(host: HostBuffer | NDArray[Any], stream: Any) -> Guard:
    """Like `stream_synced_slice`, for writing."""
    if isinstance(host, HostBuffer):
        return host.stream_synced_mut_slice(stream)
    if not _require_array(host).flags.writeable:
        raise ArgumentError("The array is read-only. Pass a writable one, such as array.copy().")
    return _synced_after(host, stream)
