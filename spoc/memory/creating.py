"""The ways of making a buffer."""

import math
from typing import Any, cast

from spoc.abilities import MEMORY_KINDS
from spoc.checks import whole_number
from spoc.device import Device, require_device, stream_for
from spoc.errors import ArgumentError
from spoc.memory.borrowing import Loan, device_of
from spoc.memory.buffer import Buffer
from spoc.memory.dtypes import device_dtype, host_array
from spoc.memory.host import HostBuffer
from spoc.memory.pool import Block, MemoryKind, Pool, require_kind


def _as_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(whole_number("Each size in a shape", size, 0) for size in sizes)


def empty(device: Device, shape: Any, dtype: Any = "float32", *, kind: str = "device", stream: Any = None) -> Buffer:
    """A buffer whose contents are not set. `kind` is "device", "pinned", "unified" or "mapped"."""
    chosen = stream_for(require_device(device), stream)
    memory_kind = require_kind(device, kind)
    sizes = _as_shape(shape)
    element = device_dtype(dtype)
    num_bytes = math.prod(sizes) * element.itemsize
    lease = device._part(Pool).lease(num_bytes, chosen, memory_kind) if num_bytes else None
    is_on_host = memory_kind in (MemoryKind.PINNED, MemoryKind.UNIFIED)
    return (HostBuffer if is_on_host else Buffer)(chosen, lease, 0, sizes, element, memory_kind)


def zeros(device: Device, shape: Any, dtype: Any = "float32", *, kind: str = "device", stream: Any = None) -> Buffer:
    """A buffer of zeros."""
    buffer = empty(device, shape, dtype, kind=kind, stream=stream)
    buffer._fill_bytes(0, buffer.stream)
    return buffer


def to_device(device: Device, array: Any, dtype: Any = None, *, kind: str = "device", stream: Any = None) -> Buffer:
    """A new buffer with a copy of the array, which may have any strides or byte order, or be on a device."""
    chosen = stream_for(require_device(device), stream)
    home = device_of(array)
    with Loan(home or device, [array] if home else [], chosen if home is device else None) as borrowed:
        source: Any = borrowed[0] if home else host_array(array, dtype)
        if home and (home is not device or dtype is not None):
            source = host_array(source.numpy(), dtype)
        buffer = empty(device, source.shape, source.dtype, kind=kind, stream=chosen)
        buffer.copy_from(source, stream=chosen)
    return buffer


def import_memory(device: Device, fd: Any, shape: Any, dtype: Any = "float32", *, stream: Any = None) -> Buffer:
    """A buffer over memory that another process or API exported. The descriptor stays the caller's.

    The shape must cover the whole of that memory. Nothing orders this process's work with the other's.
    """
    chosen = stream_for(require_device(device), stream)
    kind = require_kind(device, MemoryKind.MAPPED)
    descriptor = whole_number("fd", fd.fileno() if hasattr(fd, "fileno") else fd, 0)
    sizes = _as_shape(shape)
    element = device_dtype(dtype)
    num_bytes = math.prod(sizes) * element.itemsize
    if not num_bytes:
        raise ArgumentError(f"The shape {sizes} is empty. Give the shape of the exported memory.")
    with device._lock:
        memory = cast(MEMORY_KINDS, device._context).import_mapped(descriptor, num_bytes)
    lease = device._part(Pool).adopt(Block(memory, num_bytes, kind, is_shared=True))
    return Buffer(chosen, lease, 0, sizes, element, kind)
