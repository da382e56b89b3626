"""Buffers: contiguous arrays on a device."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spoc.checks import whole_number
from spoc.device import Device, Stream, require_device, stream_for
from spoc.errors import ArgumentError, ArgumentTypeError, SpocError, WrongDeviceError
from spoc.memory.dtypes import device_dtype
from spoc.memory.ordering import History, Use, submit, touch
from spoc.memory.pool import Lease, Pool
from spoc.protocol import HostBytes

_READ, _WRITE = (Use.READ,), (Use.WRITE,)


class _OutOfRange(SpocError, IndexError):
    """Also an IndexError, which is what ends a `for` loop over a buffer."""


@functools.cache
def _kind_of(*traits: object) -> object:
    """One token for all buffers that a kernel's check cannot tell apart."""
    return object()


class Buffer:
    """A C-contiguous array on a device, from `empty`, `zeros` or `to_device`, or a view of one."""

    __slots__ = (
        "__weakref__",
        "_dtype",
        "_history",
        "_kind",
        "_lease",
        "_region",
        "_shape",
        "_start",
        "_stop",
        "_stream",
        "device",
    )

    def __init__(
        self, stream: Stream, lease: Lease | None, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.device: Device = stream.device
        self._stream, self._lease, self._shape, self._dtype = stream, lease, shape, dtype
        num_bytes = math.prod(shape) * dtype.itemsize
        self._start, self._stop = start, start + num_bytes
        self._kind = _kind_of(stream.device, dtype, math.gcd(start, 256))
        self._history = lease.block.history if lease else History()
        self._region = lease.block.memory.region(start, num_bytes) if lease and num_bytes else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def stream(self) -> Stream:
        """The stream that it was created on. It can be used on any."""
        return self._stream

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def num_bytes(self) -> int:
        return self._stop - self._start

    @property
    def is_empty(self) -> bool:
        return self._stop == self._start

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentTypeError("A buffer with no dimensions has no length. Use .size, or reshape it.")
        return self._shape[0]

    def __repr__(self) -> str:
        return f"<Buffer {self._shape} {self._dtype} on {self.device.id}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentTypeError("A buffer cannot be pickled or copied this way. Use buffer.numpy().")

    def __getitem__(self, index: int | slice) -> Buffer:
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

    def split_at(self, index: int) -> tuple[Buffer, Buffer]:
        """Views of the rows before `index`, and of the rest."""
        if whole_number("index", index, 0) > len(self):
            raise ArgumentError(f"Cannot split at {index}: choose an index from 0 to {len(self)}.")
        return self[:index], self[index:]

    def reshape(self, *shape: Any) -> Buffer:
        """A view with another shape. One dimension may be -1."""
        try:
            resolved = np.broadcast_to(np.uint8(0), (self.size,)).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"Cannot reshape a buffer of shape {self._shape}: {error}.") from None
        return self._view(0, resolved)

    def reinterpret(self, dtype: Any) -> Buffer:
        """A view of the same bytes as another dtype. As in NumPy, the last dimension takes up the change."""
        element = device_dtype(dtype)
        if element.itemsize == self._dtype.itemsize:
            shape = self._shape
        else:
            row_bytes = math.prod(self._shape[-1:]) * self._dtype.itemsize
            if row_bytes % element.itemsize:
                raise ArgumentError(
                    f"Cannot view rows of {row_bytes} bytes as {element}, which has {element.itemsize}. "
                    "Slice or reshape the buffer first."
                )
            shape = (*self._shape[:-1], row_bytes // element.itemsize)
        if self._start % element.alignment:
            raise ArgumentError(
                f"Cannot view memory that starts at byte {self._start} as {element}. "
                f"Start the view on a multiple of {element.alignment} bytes."
            )
        return self._view(0, shape, element)

    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any] | None = None) -> Buffer:
        return Buffer(self._stream, self._lease, self._start + offset, shape, dtype or self._dtype)

    def numpy(self, *, stream: Stream | None = None) -> NDArray[Any]:
        """A copy on the host. Waits for the work that writes this buffer."""
        stream = stream_for(self.device, stream)
        array = np.empty(self._shape, self._dtype)
        if not self.is_empty:
            # Waiting first keeps the device's lock free for other threads.
            touch(stream, self, Use.READ)
            stream.synchronize()
            submit(stream, "copy to host", stream._queue.download, (_bytes(array), self._region), (self,), _READ)
        return array

    def copy_from(self, source: Buffer | ArrayLike, *, stream: Stream | None = None) -> None:
        """Overwrites this buffer from one of the same shape and dtype, or from a host array.

        The host array may be changed as soon as this returns.
        """
        stream = stream_for(self.device, stream)
        if not isinstance(source, Buffer):
            is_typed = hasattr(source, "dtype")
            source = host_array(source, None if is_typed else self._dtype)
        if source.dtype != self._dtype:
            raise ArgumentTypeError(
                f"Cannot copy {source.dtype} elements into a {self._dtype} buffer. "
                f"Convert them first: array.astype({str(self._dtype)!r})."
            )
        if source.shape != self._shape:
            raise ArgumentError(
                f"Cannot copy shape {source.shape} into a buffer of shape {self._shape}. Slice or reshape one of them."
            )
        if isinstance(source, Buffer):
            self._copy_on_device(source, stream)
        elif not self.is_empty:
            submit(
                stream,
                "copy to device",
                stream._queue.upload,
                (self._region, _bytes(source)),
                (self,),
                _WRITE,
            )

    def _copy_on_device(self, source: Buffer, stream: Stream) -> None:
        if source.device is not self.device:
            raise WrongDeviceError(
                f"The source is on another device, {source.device.id}. Copy through the host: source.numpy()."
            )
        if self.is_empty:
            return
        if source._history is self._history and source._start < self._stop and self._start < source._stop:
            # Drivers do not define a copy between ranges that overlap.
            staged = empty(self.device, self._shape, self._dtype, stream=stream)
            staged._copy_on_device(source, stream)
            source = staged
        args = (self._region, source._region, self.num_bytes)
        submit(stream, "copy on device", stream._queue.copy, args, (source, self), (Use.READ, Use.WRITE))

    def _fill_bytes(self, byte: int, stream: Stream) -> None:
        if not self.is_empty:
            submit(stream, "fill", stream._queue.fill, (self._region, byte, self.num_bytes), (self,), _WRITE)

    def device_ptr(self, stream: Stream | None = None) -> contextlib.AbstractContextManager[Any]:
        """Lends the memory to outside code that reads it on `stream`, inside a `with` block.

        It gives an address on CUDA, and what pyopencl takes as an argument on OpenCL; None if empty.
        """
        return self._lend(stream_for(self.device, stream), Use.READ)

    def device_ptr_mut(self, stream: Stream | None = None) -> contextlib.AbstractContextManager[Any]:
        """Like `device_ptr`, for code that writes."""
        return self._lend(stream_for(self.device, stream), Use.WRITE)

    @contextlib.contextmanager
    def _lend(self, stream: Stream, use: Use) -> Iterator[Any]:
        touch(stream, self, use)
        try:
            lease = None if self.is_empty else self._lease
            yield lease and lease.block.memory.expose(self._start, self.num_bytes)
        finally:
            touch(stream, self, use)


def _bytes(array: NDArray[Any]) -> HostBytes:
    return array.reshape(-1).view(np.uint8)


def host_array(values: Any, dtype: Any = None) -> NDArray[Any]:
    """The values as a contiguous array that a device can hold. It copies only if it must."""
    target = None if dtype is None else device_dtype(dtype)
    if isinstance(values, np.ma.MaskedArray):
        raise ArgumentTypeError("A device buffer has no mask. Pass array.filled(value) instead.")
    try:
        array = np.asarray(values, target)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentTypeError(f"Cannot make an array of these values: {error}") from None
    return np.asarray(array, device_dtype(array.dtype), order="C")


def _as_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(whole_number("Each size in a shape", size, 0) for size in sizes)


def empty(device: Device, shape: Any, dtype: Any = "float32", *, stream: Stream | None = None) -> Buffer:
    """A buffer whose contents are not set."""
    stream = stream_for(require_device(device), stream)
    sizes, element = _as_shape(shape), device_dtype(dtype)
    num_bytes = math.prod(sizes) * element.itemsize
    return Buffer(stream, device._part(Pool).lease(num_bytes, stream) if num_bytes else None, 0, sizes, element)


def zeros(device: Device, shape: Any, dtype: Any = "float32", *, stream: Stream | None = None) -> Buffer:
    """A buffer of zeros."""
    buffer = empty(device, shape, dtype, stream=stream)
    buffer._fill_bytes(0, buffer.stream)
    return buffer


def to_device(device: Device, array: Any, dtype: Any = None, *, stream: Stream | None = None) -> Buffer:
    """A new buffer with a copy of the array, which may have any strides or byte order."""
    require_device(device)
    if isinstance(array, Buffer) and (array.device is not device or dtype is not None):
        array = array.numpy()
    source = array if isinstance(array, Buffer) else host_array(array, dtype)
    buffer = empty(device, source.shape, source.dtype, stream=stream)
    buffer.copy_from(source, stream=stream)
    return buffer
