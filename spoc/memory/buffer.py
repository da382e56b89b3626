"""Buffers: contiguous arrays on a device."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import operator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spoc.abilities import EXPORTED_MEMORY, has_ability
from spoc.checks import whole_number
from spoc.device import Device, Stream, stream_for
from spoc.errors import ArgumentError, ArgumentTypeError, SpocError, UnsupportedError, WrongDeviceError
from spoc.memory import sharing
from spoc.memory.dtypes import alignment_of, device_dtype, host_array, to_list
from spoc.memory.guards import lend
from spoc.memory.ordering import History, Use, submit, touch
from spoc.memory.pool import Lease, MemoryKind, Pool
from spoc.protocol import HostBytes

_READ, _WRITE = (Use.READ,), (Use.WRITE,)


class _OutOfRange(SpocError, IndexError):
    """An index outside a buffer. It is also an `IndexError`, which is what ends a `for` loop over a buffer."""


@functools.cache
def _token_for(*traits: object) -> object:
    """An object that is shared by all buffers that a kernel's argument check cannot tell apart."""
    return object()


def as_bytes(array: NDArray[Any]) -> HostBytes:
    return array.reshape(-1).view(np.uint8)


class Buffer:
    """A C-contiguous array on a device, from `empty`, `zeros` or `to_device`, or a view of one.

    An index or a slice of the first axis gives a view. The memory is freed when the buffer and all its views are
    collected. spoc orders the work on it between streams.
    """

    __slots__ = (
        *("__weakref__", "_dtype", "_history", "_is_writable", "_kind", "_lease", "_region", "_shape"),
        *("_start", "_stop", "_stream", "_token", "device"),
    )

    def __init__(
        self,
        stream: Stream,
        lease: Lease | None,
        start: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        kind: MemoryKind = MemoryKind.DEVICE,
        is_writable: bool = True,
    ) -> None:
        self.device: Device = stream.device
        """The device that it belongs to."""
        self._stream = stream
        self._lease = lease
        self._shape = shape
        self._dtype = dtype
        self._kind = kind
        self._is_writable = is_writable
        num_bytes = math.prod(shape) * dtype.itemsize
        self._start, self._stop = start, start + num_bytes
        self._token = _token_for(stream.device, dtype, math.gcd(start, 256), kind, is_writable)
        self._history = lease.block.history if lease else History()
        self._region = lease.block.memory.region(start, num_bytes) if lease and num_bytes else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of elements along each axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The elements' type, as a NumPy dtype."""
        return self._dtype

    @property
    def kind(self) -> MemoryKind:
        """The kind of memory that it is in."""
        return self._kind

    @property
    def stream(self) -> Stream:
        """The stream that it was created on. It can be used on any."""
        return self._stream

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def num_bytes(self) -> int:
        """The size of all its elements together."""
        return self._stop - self._start

    @property
    def is_empty(self) -> bool:
        """Whether it has no elements."""
        return self._stop == self._start

    @property
    def is_writable(self) -> bool:
        """False for a view from `read_only`, and for another library's read-only array."""
        return self._is_writable

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentTypeError("A buffer with no dimensions has no length. Use .size, or reshape it.")
        return self._shape[0]

    def __repr__(self) -> str:
        notes = f"{', read-only' * (not self._is_writable)}{f', {self._kind}' * (self._kind != MemoryKind.DEVICE)}"
        return f"<Buffer {self._shape} {self._dtype} on {self.device.id}{notes}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentTypeError("A buffer cannot be pickled or copied this way. Use buffer.numpy().")

    # Views

    def __getitem__(self, index: int | slice) -> Self:
        """A view of some rows, or of one. It shares this buffer's memory."""
        rows = len(self)
        row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        if isinstance(index, numbers.Integral) and not isinstance(index, bool):
            if not -rows <= index < rows:
                raise _OutOfRange(f"Index {index} is outside a buffer of length {rows}.")
            return self._view(operator.index(index) % rows * row_bytes, self._shape[1:])
        try:
            start, stop, step = index.indices(rows)  # type: ignore[union-attr]
        except (AttributeError, TypeError, ValueError):
            step = None
        if step != 1:
            raise ArgumentError(
                f"A view is contiguous, so it takes one index or one start:stop range, not {index!r}. "
                "For anything else, index buffer.numpy()."
            )
        return self._view(start * row_bytes, (max(stop - start, 0), *self._shape[1:]))

    def split_at(self, index: int) -> tuple[Self, Self]:
        """Views of the rows before `index`, and of the rest."""
        if whole_number("index", index, 0) > len(self):
            raise ArgumentError(f"Cannot split at {index}: choose an index from 0 to {len(self)}.")
        return self[:index], self[index:]

    def reshape(self, *shape: Any) -> Self:
        """A view with another shape. One dimension may be -1."""
        try:
            resolved = np.broadcast_to(np.uint8(0), (self.size,)).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"Cannot reshape a buffer of shape {self._shape}: {error}.") from None
        return self._view(0, resolved)

    def reinterpret(self, dtype: Any) -> Self:
        """A view of the same bytes as another dtype. As in NumPy, the last dimension takes up the change."""
        element = device_dtype(dtype)
        shape = self._shape
        if element.itemsize != self._dtype.itemsize:
            row_bytes = math.prod(shape[-1:]) * self._dtype.itemsize
            if row_bytes % element.itemsize:
                raise ArgumentError(
                    f"Cannot view rows of {row_bytes} bytes as {element}, which has {element.itemsize}. "
                    "Slice or reshape the buffer first."
                )
            shape = (*shape[:-1], row_bytes // element.itemsize)
        if self._start % alignment_of(element):
            raise ArgumentError(
                f"To be viewed as {element}, a view must start on a multiple of {alignment_of(element)} bytes."
            )
        return self._view(0, shape, element)

    def read_only(self) -> Self:
        """A view that nothing can write through. A kernel takes it only for a const pointer."""
        return type(self)(self._stream, self._lease, self._start, self._shape, self._dtype, self._kind, False)

    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any] | None = None) -> Self:
        element = self._dtype if dtype is None else dtype
        return type(self)(
            self._stream, self._lease, self._start + offset, shape, element, self._kind, self._is_writable
        )

    def _overlaps(self, other: Buffer) -> bool:
        return other._history is self._history and other._start < self._stop and self._start < other._stop

    def _require_writable(self, label: str = "This buffer") -> None:
        if not self._is_writable:
            raise ArgumentError(f"{label} is a read-only view, and would be written. Use the buffer that it views.")

    # Copies

    def numpy(self, *, stream: Any = None) -> NDArray[Any]:
        """Returns a copy on the host, as a NumPy array. It waits for the work that writes this buffer."""
        array = np.empty(self._shape, self._dtype)
        chosen = stream_for(self.device, stream)
        if not self.is_empty:
            self._download(as_bytes(array), chosen)
        return array

    def tolist(self) -> Any:
        """The elements as Python's own values. 128-bit integers become ints."""
        return to_list(self.numpy())

    def copy_from(self, source: Buffer | ArrayLike, *, stream: Any = None) -> None:
        """Overwrites this buffer from one of the same shape and dtype, or from a host array.

        The host array may be changed as soon as this returns. A copy between buffers never waits.
        """
        chosen = stream_for(self.device, stream)
        self._require_writable()
        if not isinstance(source, Buffer):
            source = host_array(source, None if hasattr(source, "dtype") else self._dtype)
        if source.dtype != self._dtype:
            raise ArgumentTypeError(
                f"Cannot copy {source.dtype} elements into a {self._dtype} buffer. "
                f"Convert them first: array.astype({str(self._dtype)!r})."
            )
        if source.shape != self._shape:
            raise ArgumentError(
                f"Cannot copy shape {source.shape} into a buffer of shape {self._shape}. Slice or reshape one of them."
            )
        if isinstance(source, Buffer) and source.device is not self.device:
            raise WrongDeviceError(
                f"The source is on another device, {source.device.id}. Copy through the host: source.numpy()."
            )
        if self.is_empty:
            return
        if isinstance(source, Buffer):
            self._copy(source, chosen)
        else:
            self._upload(as_bytes(source), chosen)

    def _download(self, target: HostBytes, stream: Stream) -> None:
        _refuse_capture(stream)
        # Waiting first keeps the device's lock free for other threads.
        touch(stream, self, Use.READ)
        stream.synchronize()
        submit(stream, "copy to host", stream._queue.download, (target, self._region), (self,), _READ)

    def _upload(self, source: HostBytes, stream: Stream) -> None:
        _refuse_capture(stream)
        submit(stream, "copy to device", stream._queue.upload, (self._region, source), (self,), _WRITE)

    def _copy(self, source: Buffer, stream: Stream) -> None:
        # Drivers do not define a copy between ranges that overlap, and not all can copy within the host.
        if self._overlaps(source) or self._kind is source._kind is MemoryKind.PINNED:
            staged = Buffer(stream, self.device._part(Pool).lease(self.num_bytes, stream), 0, self._shape, self._dtype)
            staged._copy(source, stream)
            source = staged
        way = (
            "to host"
            if self._kind is MemoryKind.PINNED
            else "to device"
            if source._kind is MemoryKind.PINNED
            else "on device"
        )
        args = (self._region, source._region, self.num_bytes)
        submit(stream, f"copy {way}", stream._queue.copy, args, (source, self), (Use.READ, Use.WRITE))

    def _fill_bytes(self, byte: int, stream: Stream, name: str | None = "fill") -> None:
        if not self.is_empty:
            submit(stream, name, stream._queue.fill, (self._region, byte, self.num_bytes), (self,), _WRITE)

    # Outside code

    def device_ptr(self, stream: Any = None) -> contextlib.AbstractContextManager[Any]:
        """Lends the memory to outside code that reads it on `stream`, inside a `with` block.

        It gives an address on CUDA, and what pyopencl takes as an argument on OpenCL; None if empty.
        """
        return lend(self, stream_for(self.device, stream), Use.READ, self._expose)

    def device_ptr_mut(self, stream: Any = None) -> contextlib.AbstractContextManager[Any]:
        """Like `device_ptr`, for code that writes."""
        self._require_writable()
        return lend(self, stream_for(self.device, stream), Use.WRITE, self._expose)

    def _expose(self) -> Any:
        return self._lease.block.memory.expose(self._start, self.num_bytes) if self._lease and self.num_bytes else None

    def export_fd(self) -> int:
        """A new file descriptor for another process's `import_memory`. The caller closes it."""
        memory = self._lease.block.memory if self._lease and self._start == 0 else None
        if not has_ability(memory, EXPORTED_MEMORY):
            raise ArgumentError('Only a whole buffer made with kind="mapped" can be exported. Make one, and copy.')
        self.device.synchronize()
        return int(memory.export_fd())

    def to_pyopencl(self, *, stream: Any = None) -> Any:
        """A `pyopencl.array.Array` over the same memory, on the stream's queue."""
        return sharing.to_pyopencl(self, stream_for(self.device, stream))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return sharing.to_numpy(self, dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return sharing.dlpack_device(self)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        return sharing.to_dlpack(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return sharing.cuda_array_interface(self)


def _refuse_capture(stream: Stream) -> None:
    if stream._is_capturing():
        raise UnsupportedError('A graph cannot capture a copy to or from a NumPy array. Use kind="pinned" memory.')
