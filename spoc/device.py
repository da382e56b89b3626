"""Devices and their streams."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar, cast

from attrs import frozen

from spoc import options, registry
from spoc.abilities import FOREIGN_QUEUES, ForeignQueue
from spoc.errors import (
    ArgumentTypeError,
    CompileError,
    SpocError,
    UnavailableError,
    UnknownDeviceError,
    WrongDeviceError,
)
from spoc.protocol import COMPILER, CONTEXT, QUEUE, Backend, DeviceInfo, DeviceKind, Language

_PROBES = {
    Language.OPENCL_C: "__kernel void probe(__global float* x) { x[get_global_id(0)] = 1.0f; }",
    Language.CUDA_CPP: "__global__ void probe(float* x) { x[threadIdx.x] = 1.0f; }",
}

_MOST_ADOPTED = 64

Part = TypeVar("Part")
Recorder = Callable[["Stream", str, Callable[..., None], tuple[Any, ...]], None]


class Stream:
    """A queue of work on one device, from `Device.create_stream`. Its commands run in order."""

    # Hooks that `spoc.profiling` sets. The recorder runs each command in place of its caller.
    _recorder: ClassVar[Recorder | None] = None
    _on_use: ClassVar[Callable[[Stream], None] | None] = None

    def __init__(self, device: Device, queue: QUEUE) -> None:
        self.device = device
        self._queue = queue
        self._is_lent = False  # outside code may queue commands that spoc does not see
        # These belong to `spoc.memory.ordering`.
        self._is_sole = False
        self._has_joined = False
        self._serial = 0
        self._awaited: weakref.WeakKeyDictionary[Stream, int] = weakref.WeakKeyDictionary()
        self._is_capturing: Callable[[], bool] = getattr(queue, "is_capturing", bool)
        self._captured_memory: list[Any] = []
        if hasattr(queue, "identity"):  # so that it is known again when another library hands it back
            device._streams[queue.identity] = self
        release_with(self, queue.destroy)

    @property
    def handle(self) -> Any:
        """The driver's stream: a `CUstream` as an integer, or a pyopencl `CommandQueue`."""
        self._is_lent = True
        return self._queue.handle

    def synchronize(self) -> None:
        """Waits until all work queued on this stream is done."""
        registry.refuse_forked_child()
        self._queue.synchronize()

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        if self.device.info.language is not Language.CUDA_CPP:
            raise AttributeError(f"A stream of {self.device.id} is not a CUDA stream.")
        return lambda: (0, self.handle)

    def __repr__(self) -> str:
        return f"<Stream {id(self):#x} on {self.device.id}>"


class _PerThread(threading.local):
    stream: Stream | None = None


class Device:
    """A device, from `get_device` or `list_devices`. There is one object for each id."""

    def __init__(self, backend: str, index: int, info: DeviceInfo) -> None:
        self.id = info.id
        self.name = info.name
        self.backend = backend
        self.info = info
        self._index = index
        self._lock: Any = threading.RLock()  # held while a command is queued
        self._thread = _PerThread()
        self._opened: tuple[CONTEXT, Stream] | None = None
        self._find_callers_queue: Callable[[], ForeignQueue | None] = lambda: None
        self._streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self._adopted: dict[int, Stream] = {}
        self._parts: dict[object, Any] = {}

    @property
    def default_stream(self) -> Stream:
        return (self._opened or self._open())[1]

    @property
    def current_stream(self) -> Stream:
        """This thread's choice by `use_stream`; else PyTorch's or CuPy's current stream; else the default."""
        if (chosen := self._thread.stream) is not None:
            return chosen
        default = (self._opened or self._open())[1]
        found = self._find_callers_queue()
        return default if found is None else self._adopt(*found)

    def _callers_streams(self) -> list[Stream]:
        """The current stream, then any other that a library in use regards as current."""
        return list(dict.fromkeys([self.current_stream, *self._libraries_streams()]))

    def _libraries_streams(self) -> list[Stream]:
        queues: Sequence[ForeignQueue | None] = getattr(self._context, "callers_queues", tuple)()
        return [self._adopt(*found) if found else self.default_stream for found in queues]

    def _order_after(self, earlier: QUEUE, later: QUEUE) -> None:
        """Makes one queue wait for all that is now in another."""
        with self._lock:
            end = self._context.create_event()
            try:
                end.record(earlier)
                later.wait(end)
            finally:
                end.destroy()

    def _adopt(self, handle: int, owner: object) -> Stream:
        stream = self._adopted.get(handle) or self._streams.get(handle)
        if stream is None:
            with self._lock:
                if len(self._adopted) >= _MOST_ADOPTED:
                    del self._adopted[next(iter(self._adopted))]
                queue = cast(FOREIGN_QUEUES, self._context).adopt_queue(handle, owner)
                stream = self._adopted.setdefault(handle, Stream(self, queue))
                stream._is_lent = True
        return stream

    def create_stream(self) -> Stream:
        with self._lock:
            return Stream(self, self._context.create_queue())

    def wrap_stream(self, stream: Any) -> Stream:
        """Another library's stream as one of spoc's: anything with `__cuda_stream__`, or a pyopencl queue."""
        return stream_for(self, stream)

    def synchronize(self) -> None:
        """Waits until the work on all of this device's streams is done."""
        registry.refuse_forked_child()
        self._context.synchronize()

    def __repr__(self) -> str:
        return f"<Device {self.id}: {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.id,)

    @property
    def _context(self) -> CONTEXT:
        return (self._opened or self._open())[0]

    def _open(self) -> tuple[CONTEXT, Stream]:
        with self._lock:
            if self._opened is None:
                context = registry.load_backend(self.backend).create_context(self._index)
                self._find_callers_queue = getattr(context, "callers_queue", self._find_callers_queue)
                self._opened = context, Stream(self, context.default_queue())
            return self._opened

    @functools.cached_property
    def _compiler(self) -> COMPILER:
        with self._lock:
            return registry.load_backend(self.backend).create_compiler(self._index)

    def _part(self, kind: Callable[[Device], Part]) -> Part:
        """This device's one instance of a higher layer's state, such as its memory pool."""
        if kind not in self._parts:
            with self._lock:
                if kind not in self._parts:
                    self._parts[kind] = kind(self)
        part: Part = self._parts[kind]
        return part

    @functools.cached_property
    def _fault(self) -> UnavailableError | None:
        """Why the device cannot be used. Drivers list devices that cannot compile, so it is tried."""
        try:
            self._compiler.compile(_PROBES[self.info.language], "probe")
        except UnavailableError as error:
            return error
        except SpocError as error:
            detail = error.log if isinstance(error, CompileError) else error
            return UnavailableError(
                f"{self.id} ({self.name}) is listed but cannot compile a trivial kernel: {detail}",
                f"Update or remove its driver ({self.info.platform}). For a working CPU device on x86-64, "
                f"run: {sys.executable} -m pip install intel-opencl-rt intel-cmplr-lib-rt",
            )
        return None


@frozen
class Finding:
    """The state of one device, or of a backend that has none."""

    subject: str
    device: Device | None
    fault: UnavailableError | None


_listed: dict[str, list[Device]] = {}
_listing_lock = threading.RLock()


def _devices_of(backend: str) -> list[Device]:
    registry.refuse_forked_child()
    with _listing_lock:
        if backend not in _listed:
            name = Backend(backend) if backend in list(Backend) else backend
            infos = registry.load_backend(backend).list_devices()
            _listed[backend] = [Device(name, index, info) for index, info in enumerate(infos)]
        return _listed[backend]


def _every_backend() -> tuple[list[Device], list[Finding]]:
    registry.refuse_forked_child()
    devices: list[Device] = []
    absent = []
    for backend in registry.backend_names():
        try:
            devices += _devices_of(backend)
        except UnavailableError as error:
            absent.append(Finding(str(backend), None, error))
    return devices, absent


def same_hardware(device: Device) -> list[Device]:
    """The device, and the same hardware under other backends, which may know more about it."""
    if device.info.kind is DeviceKind.CPU or device.info.language is Language.CUDA_CPP:
        return [device]
    twins = (other for other in _every_backend()[0] if other.info.hardware_id == device.info.hardware_id)
    return list(dict.fromkeys([device, *twins]))


def diagnose() -> list[Finding]:
    """Tries every device of every backend."""
    devices, absent = _every_backend()
    return [Finding(device.id, device, device._fault) for device in devices] + absent


def list_devices() -> list[Device]:
    """Every device that can compile a kernel. `spoc doctor` explains the others."""
    return [device for device in _every_backend()[0] if device._fault is None]


def get_device(name: str | Device | None = None) -> Device:
    """The device with an id ("cuda:1"), or the best working one of a backend ("opencl").

    With no name: `$SPOC_DEVICE`, else the best working device of all.
    """
    if isinstance(name, Device):
        return name
    if name is not None:
        return _best_working(candidates_for(name), [])
    if requested := options.requested_device():
        try:
            return get_device(requested)
        except UnknownDeviceError as error:
            raise UnknownDeviceError(f"{error} (The name came from $SPOC_DEVICE.)") from None
    devices, absent = _every_backend()
    return _best_working(devices, [finding.fault for finding in absent if finding.fault])


def candidates_for(name: str) -> list[Device]:
    """The devices that a name can mean, without trying them."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f'A device is named by text such as "cuda:0" or "opencl", not {name!r}.')
    backend, colon, index = (part.strip() for part in name.lower().partition(":"))
    devices = _devices_of(backend)
    if not colon:
        return devices
    if not re.fullmatch(r"[0-9]{1,9}", index) or int(index) >= len(devices):
        known = ", ".join(f"{device.id} ({device.name})" for device in devices)
        raise UnknownDeviceError(f"There is no device {name!r}. Choose from {known}.")
    return [devices[int(index)]]


def _best_working(devices: list[Device], faults: list[UnavailableError]) -> Device:
    def rank(device: Device) -> tuple[int, int, int]:
        info = device.info
        return list(DeviceKind).index(info.kind), -len(info.features), -info.compute_units

    for device in sorted(devices, key=rank):
        if device._fault is None:
            return device
        faults.append(device._fault)
    if len(faults) == 1:
        raise UnavailableError(faults[0].reason, faults[0].remedy)
    raise UnavailableError(
        "No device can be used.", "\n".join(f"- {fault.reason}\n  {fault.remedy}" for fault in faults)
    )


@contextlib.contextmanager
def use_stream(stream: Stream) -> Iterator[Stream]:
    """Makes `stream` the current stream of its device, in this thread."""
    if not isinstance(stream, Stream):
        raise ArgumentTypeError(
            f"use_stream takes a Stream, from device.create_stream() or device.wrap_stream(), not {stream!r}."
        )
    thread = stream.device._thread
    earlier, thread.stream = thread.stream, stream
    try:
        yield stream
    finally:
        thread.stream = earlier


def require_device(device: object) -> Device:
    if not isinstance(device, Device):
        raise ArgumentTypeError(f"Expected a Device, not {type(device).__name__}. Get one from spoc.get_device().")
    return device


def stream_for(device: Device, stream: Any) -> Stream:
    """The stream that a `stream=` argument means."""
    if stream is None:
        return device.current_stream
    if not isinstance(stream, Stream):
        recognise = getattr(device._context, "recognise_queue", lambda _: None)
        if found := recognise(stream):
            return device._adopt(*found)
        raise ArgumentTypeError(
            f"stream must be a stream of {device.id}, such as device.create_stream(), not {stream!r}."
        )
    if stream.device is not device:
        raise WrongDeviceError(
            f"The stream belongs to another device, {stream.device.id}. Use a stream of {device.id}."
        )
    return stream


def release_with(owner: object, release: Callable[[], None]) -> weakref.finalize[Any, Any]:
    """Calls `release` when `owner` is collected. At exit the driver reclaims everything itself."""
    finalizer = weakref.finalize(owner, release_quietly, release)
    finalizer.atexit = False
    return finalizer


def release_quietly(release: Callable[[], None]) -> None:
    # After a fault every driver call fails; the fault itself is raised where the user waits.
    if not registry.is_forked_child():
        with contextlib.suppress(SpocError):
            release()


class _Forked:
    """Takes the place of a device's lock in a forked child, so that commands need no check of their own."""

    def __enter__(self) -> None:
        registry.refuse_forked_child()

    def __exit__(self, *_: object) -> None:
        pass


def _disown_devices() -> None:
    for devices in _listed.values():
        for device in devices:
            device._lock = _Forked()
            # Set aside, not released, so that each next use comes by the lock.
            device._parts = {_Forked: device._parts}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_devices)
