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
    """Does one thing, once: when its `with` block ends, on `close()`, or when it is collected."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._pending = release_with(self, action)

    @classmethod
    def record_event(cls, event: Any, stream: Stream) -> SyncOnDrop:
        """Records the event, from `create_event`, on the stream. With no event it does nothing."""
        if event is None:
            return cls(lambda: None)
        if not hasattr(event, "_recorder_on"):
            raise ArgumentTypeError(f"Expected None or what create_event(device) returns, not {event!r}.")
        return cls(event._recorder_on(stream))

    @classmethod
    def sync_stream(cls, stream: Stream | None) -> SyncOnDrop:
        """Waits for the stream. With no stream it does nothing."""
        if stream is not None and not hasattr(stream, "synchronize"):
            raise ArgumentTypeError(f"Expected None or a stream, not {stream!r}.")
        return cls(stream.synchronize if stream is not None else lambda: None)

    def close(self) -> None:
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
    """A run of elements that a device can reach."""

    def __len__(self) -> int: ...
    @property
    def num_bytes(self) -> int: ...
    @property
    def is_empty(self) -> bool: ...
    @property
    def stream(self) -> Stream: ...


@runtime_checkable
class DevicePtr(DeviceSlice, Protocol):
    def device_ptr(self, stream: Any = None) -> contextlib.AbstractContextManager[Any]: ...


@runtime_checkable
class DevicePtrMut(DeviceSlice, Protocol):
    def device_ptr_mut(self, stream: Any = None) -> contextlib.AbstractContextManager[Any]: ...


@runtime_checkable
class HostSlice(Protocol):
    """Memory that the host can reach. A NumPy array counts, through the functions of the same names."""

    def __len__(self) -> int: ...
    def stream_synced_slice(self, stream: Any = None) -> contextlib.AbstractContextManager[NDArray[Any]]: ...
    def stream_synced_mut_slice(self, stream: Any = None) -> contextlib.AbstractContextManager[NDArray[Any]]: ...


HostSlice.register(np.ndarray)
