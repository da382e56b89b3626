"""Guards that keep outside code in order with spoc's own work, and the protocols of what has them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from spoc.device import Stream, release_with
from spoc.errors import ArgumentTypeError
from spoc.memory.ordering import Use, touch


class SyncOnDrop:
    """A guard that runs an action once: when its `with` block ends, on `close()`, or when it is collected."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._pending = release_with(self, action)

    @classmethod
    def record_event(cls, event: Any, stream: Stream) -> SyncOnDrop:
        """Makes a guard that records an event from `create_event` on the stream. With no event it does nothing."""
        if event is None:
            return cls(lambda: None)
        if not hasattr(event, "_recorder_on"):
            raise ArgumentTypeError(f"Expected None or what create_event(device) returns, not {event!r}.")
        return cls(event._recorder_on(stream))

    @classmethod
    def sync_stream(cls, stream: Stream | None) -> SyncOnDrop:
        """Makes a guard that waits for the stream. With no stream it does nothing."""
        if stream is not None and not hasattr(stream, "synchronize"):
            raise ArgumentTypeError(f"Expected None or a stream, not {stream!r}.")
        return cls(stream.synchronize if stream is not None else lambda: None)

    def close(self) -> None:
        """Runs the action now, unless it has already run."""
        if self._pending.detach():
            self._action()  # here, and not through the finalizer, so that an error reaches the caller

    def __enter__(self) -> SyncOnDrop:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextlib.contextmanager
def lend(operand: Any, stream: Stream, use: Use, expose: Callable[[], Any]) -> Iterator[Any]:
    touch(stream, operand, use)
    with SyncOnDrop(lambda: touch(stream, operand, use)):
        yield expose()


@runtime_checkable
class DeviceSlice(Protocol):
    """The protocol of a run of elements that a device can reach. `Buffer` follows it."""

    def __len__(self) -> int: ...
    @property
    def num_bytes(self) -> int:
        """The size of all its elements together."""

    @property
    def is_empty(self) -> bool:
        """Whether it has no elements."""

    @property
    def stream(self) -> Stream:
        """The stream that it was created on."""


@runtime_checkable
class DevicePtr(DeviceSlice, Protocol):
    """The protocol of device memory that outside code can read. `Buffer` follows it."""

    def device_ptr(self, stream: Any = None) -> contextlib.AbstractContextManager[Any]:
        """Lends the memory to code that reads it on `stream`, inside a `with` block."""


@runtime_checkable
class DevicePtrMut(DeviceSlice, Protocol):
    """The protocol of device memory that outside code can write. `Buffer` follows it."""

    def device_ptr_mut(self, stream: Any = None) -> contextlib.AbstractContextManager[Any]:
        """Lends the memory to code that writes it on `stream`, inside a `with` block."""


@runtime_checkable
class HostSlice(Protocol):
    """The protocol of memory that the host can reach. `HostBuffer` follows it.

    A NumPy array counts too, through the functions of the same names as these methods.
    """

    def __len__(self) -> int: ...
    def stream_synced_slice(self, stream: Any = None) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """A read-only NumPy view, for a `with` block. Entering waits for the device's writes."""

    def stream_synced_mut_slice(self, stream: Any = None) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """A writable NumPy view, for a `with` block. Entering waits for the device's reads and writes."""


HostSlice.register(np.ndarray)
