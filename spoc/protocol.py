"""What a backend provides. A backend moves bytes and handles; all policy lives in `spoc`.

What a backend may leave out is in `spoc.abilities`.

Commands for one device reach its backend one at a time, from any thread. Backends raise the errors of
`spoc.errors`, never their driver's own.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

__all__ = [
    "BACKEND",
    "COMPILER",
    "CONTEXT",
    "EVENT",
    "EVENT_PAIR",
    "FUNCTION",
    "MEMORY",
    "QUEUE",
    "Backend",
    "Binary",
    "DeviceInfo",
    "DeviceKind",
    "Feature",
    "Flag",
    "Language",
    "Parameter",
    "Passing",
]

Dim3: TypeAlias = tuple[int, int, int]
HostBytes: TypeAlias = NDArray[np.uint8]
Region: TypeAlias = Any
"""A backend's own name for a range of device memory. spoc only hands it back."""


class Backend(StrEnum):
    """The backends that ship with spoc. Others go by their entry point's name."""

    CUDA = "cuda"
    OPENCL = "opencl"


class Language(StrEnum):
    OPENCL_C = "OpenCL C"
    CUDA_CPP = "CUDA C++"


class DeviceKind(StrEnum):
    GPU = "gpu"
    ACCELERATOR = "accelerator"
    CPU = "cpu"


class Feature(StrEnum):
    FLOAT64 = "float64"
    TENSOR_CORES = "tensor_cores"
    """16-bit `mma.sync`, with `ldmatrix` and asynchronous copies."""
    WARPGROUP_MMA = "warpgroup_mma"
    """Hopper's `wgmma`."""
    PINNED_MEMORY = "pinned_memory"
    UNIFIED_MEMORY = "unified_memory"
    MAPPED_MEMORY = "mapped_memory"


@frozen(kw_only=True)
class DeviceInfo:
    """What the driver says of a device. Sizes are bytes."""

    id: str
    name: str
    kind: DeviceKind
    platform: str
    driver: str
    architecture: str
    hardware_id: str
    """The same for one piece of hardware, whichever backend or driver reaches it."""
    language: Language
    features: frozenset[Feature]
    compute_units: int
    total_memory: int
    max_allocation: int
    cache_sizes: tuple[int, ...]
    """The data caches that are known, nearest first."""
    warp_size: int
    vector_bytes: int
    """The width of one thread's arithmetic: a CPU's SIMD register."""
    max_threads_per_block: int
    max_block: Dim3
    max_grid: Dim3
    max_shared_bytes: int


class Passing(StrEnum):
    VALUE = "value"
    POINTER = "pointer"
    LOCAL = "local"
    """A `__local` pointer. It takes no argument: the launch's `shared_bytes` sizes it."""


@frozen(kw_only=True)
class Parameter:
    """A kernel's parameter, as the compiler resolved it. For a pointer, the type is the pointee's."""

    name: str = ""
    passing: Passing
    scalar: str | None
    """The NumPy name of the type or of its lanes; None for a struct or void."""
    size: int
    """`sizeof` the type; 0 if it has none."""
    alignment: int = 1
    is_const: bool = False
    declared: str = ""


@frozen(kw_only=True)
class Binary:
    """One compiled kernel: plain data that can be cached or sent to another process."""

    image: bytes
    symbol: str
    parameters: tuple[Parameter, ...]
    log: str
    compile_secs: float = 0.0
    flags: tuple[str, ...] = ()
    """Those that were asked for, beyond the backend's own."""
    report: str = ""
    """What NVIDIA's assembler says of the kernel's resources. spoc moves it here from the log."""
    assembly: str = ""
    """PTX, if it was asked for."""


class Flag(StrEnum):
    """What a compiler can be asked for, if it has `spoc.abilities.COMPILER_FLAGS`."""

    FAST_MATH = "fast_math"
    REGISTER_USAGE = "register_usage"
    REPORT = "report"
    LINE_INFO = "line_info"


@frozen(kw_only=True, cache_hash=True)
class TensorLayout:
    """How a copy engine sees an array, and the box that it moves at once. Axes run from the innermost."""

    dtype: str
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    """For all axes but the innermost."""
    box: tuple[int, ...]
    """With `corners`, it is channels by pixels. Its first size, in bytes, is also the swizzle's."""
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For a convolution's windows: how far their corners reach past the image's first and last pixel."""
    steps: tuple[int, ...] | None = None


@runtime_checkable
class EVENT(Protocol):
    """A point in a queue. It can be recorded again, in any queue of its device."""

    @property
    def device(self) -> DeviceInfo: ...
    def record(self, queue: Any) -> None: ...
    def is_done(self) -> bool: ...
    def synchronize(self) -> None: ...

    def ms_since(self, earlier: Any) -> float:
        """Waits for both events, which were created with timing on."""

    def destroy(self) -> None: ...


@runtime_checkable
class EVENT_PAIR(Protocol):
    """Two points on the device's clock. It can be started again."""

    @property
    def device(self) -> DeviceInfo: ...

    def start(self, queue: Any) -> EVENT:
        """Returns the starting point, for other queues to wait on. The pair still owns it."""

    def stop(self, queue: Any) -> None: ...
    def is_done(self) -> bool: ...

    def elapsed_ms(self) -> float:
        """Waits for the stop."""

    def destroy(self) -> None: ...


@runtime_checkable
class MEMORY(Protocol):
    """One allocation, aligned for any type."""

    def region(self, offset: int, num_bytes: int) -> Region:
        """A non-empty range at any byte offset, for the queue's commands."""

    def expose(self, offset: int, num_bytes: int) -> Any:
        """The same range, as code outside spoc takes it."""

    def free(self) -> None:
        """Called once no queued command uses the memory."""


@runtime_checkable
class FUNCTION(Protocol):
    """A kernel that is loaded on a device."""

    @property
    def max_threads_per_block(self) -> int: ...
    @property
    def static_shared_bytes(self) -> int: ...
    @property
    def required_block(self) -> Dim3 | None: ...
    def destroy(self) -> None: ...


@runtime_checkable
class QUEUE(Protocol):
    """Runs commands in order. Each is on its way to the device when its call returns."""

    @property
    def handle(self) -> Any:
        """The queue, as code outside spoc takes it."""

    def launch(self, function: Any, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[Any]) -> None:
        """`grid` counts blocks. An argument is a value's bytes, a region, or None for a null pointer."""

    def upload(self, target: Region, source: HostBytes) -> None:
        """Returns once `source` may be changed."""

    def download(self, target: HostBytes, source: Region) -> None:
        """Returns once `target` is filled."""

    def copy(self, target: Region, source: Region, num_bytes: int) -> None: ...
    def fill(self, target: Region, byte: int, num_bytes: int) -> None: ...

    def wait(self, event: Any) -> None:
        """Makes later commands wait for the event as it is recorded now. The host does not wait."""

    def synchronize(self) -> None: ...
    def destroy(self) -> None: ...


@runtime_checkable
class CONTEXT(Protocol):
    def default_queue(self) -> QUEUE: ...
    def create_queue(self) -> QUEUE: ...
    def create_event(self, *, timing: bool = False) -> EVENT: ...
    def create_event_pair(self) -> EVENT_PAIR: ...
    def allocate(self, num_bytes: int) -> MEMORY: ...
    def load(self, binary: Binary, source: str) -> FUNCTION: ...
    def synchronize(self) -> None: ...


@runtime_checkable
class COMPILER(Protocol):
    @property
    def identity(self) -> str:
        """Versions, target and settings. It is the same on any machine that would compile alike."""

    @property
    def fingerprint(self) -> str:
        """Everything but the source that can change a binary, down to this machine's files."""

    def compile(self, source: str, name: str) -> Binary:
        """`source` is in the device's own language, and includes only the compiler's own headers."""


@runtime_checkable
class BACKEND(Protocol):
    """A backend's module. Each function raises `UnavailableError` for something that is not installed."""

    def list_devices(self) -> Sequence[DeviceInfo]:
        """At least one device. Ids are "name:index", in the same order in every process."""

    def create_context(self, index: int) -> CONTEXT: ...
    def create_compiler(self, index: int) -> COMPILER: ...
