"""What a backend may provide besides `spoc.protocol`. spoc looks for each ability, and does without it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from spoc.protocol import COMPILER, MEMORY, QUEUE, Dim3, Flag, Parameter, Passing, TensorLayout

__all__ = [
    "ACTIVITY",
    "ACTIVITY_LOG",
    "ALL_QUEUES",
    "CAPTURE_RANGE",
    "CAPTURE_STATUS",
    "COMMAND",
    "COMMAND_TIMES",
    "COMPILER_FLAGS",
    "EXPORTED_MEMORY",
    "FOREIGN_MEMORY",
    "FOREIGN_QUEUES",
    "GRAPH",
    "GRAPHS",
    "HOLD",
    "HOLDS",
    "HOST_MEMORY",
    "LAUNCHERS",
    "MEMORY_KINDS",
    "PERSISTING_CACHE",
    "PYOPENCL_ARRAYS",
    "QUEUED_TIME",
    "QUEUE_IDENTITY",
    "RANGES",
    "TARGET_COMPILERS",
    "TELEMETRY",
    "TENSOR_MAPS",
    "TRACE",
    "TRACES",
    "Activity",
    "Telemetry",
    "Traced",
    "plain_format",
]

ForeignQueue: TypeAlias = tuple[int, object]
"""Another library's queue: its handle, and an object that keeps it alive."""


Launcher: TypeAlias = Callable[[Any, Sequence[Any]], None]

NUMBER_FORMATS = {
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}


Ability = TypeVar("Ability")


def has_ability(owner: object, ability: type[Ability], only: str = "") -> TypeGuard[Ability]:
    """The one way to look for an ability: all of its members, or `only` one where each is optional by itself."""
    protocol: type = ability
    for name in _members(protocol, only):  # noqa: SIM110  # quicker than all(), and some launches ask
        if not hasattr(owner, name):
            return False
    return True


@functools.cache
def _members(ability: type, only: str) -> tuple[str, ...]:
    declared = tuple(name for name in (*vars(ability), *inspect.get_annotations(ability)) if not name.startswith("_"))
    assert not only or only in declared, f"{ability.__name__} does not declare {only}"
    return (only,) if only else declared


def plain_format(parameter: Parameter) -> str | None:
    """The `struct` format of a parameter that is one plain number."""
    format = NUMBER_FORMATS.get(parameter.scalar or "")
    is_plain = format and parameter.passing is Passing.VALUE and struct.calcsize("=" + format) == parameter.size
    return format if is_plain else None


class LAUNCHERS(Protocol):
    """On a function: a quicker way to repeat a launch."""

    def launcher(self, grid: Dim3, block: Dim3, shared_bytes: int) -> Launcher:
        """It takes a queue and arguments as `QUEUE.launch` does, but plain numbers as they are.

        If `struct` cannot pack one, its error passes through, and nothing is queued.
        """


class TENSOR_MAPS(Protocol):
    """On a function of a device with `Feature.WARPGROUP_MMA`: descriptors for its copy engine (TMA)."""

    def tensor_map(self, address: int, layout: TensorLayout) -> bytes:
        """The descriptor of the array at a region's address, to pass to the kernel as a struct."""


class TARGET_COMPILERS(Protocol):
    """On a backend's module: it can compile for an architecture with no device present."""

    def compiler_for_target(self, target: str) -> COMPILER:
        """`target` is the backend's own name for the architecture, such as "sm_90a"."""


class COMPILER_FLAGS(Protocol):
    """On a compiler: it takes flags. Each method is looked for by itself."""

    def spell(self, flag: Flag, value: Any) -> Sequence[str] | None:
        """The compiler's own words for this, or None if it has none."""

    def with_flags(self, flags: Sequence[str], *, keeps_assembly: bool) -> COMPILER:
        """A compiler that adds these, and whose fingerprint covers them."""


class COMMAND(Protocol):
    """A queued command that the driver timed."""

    def is_done(self) -> bool: ...

    def interval_ns(self) -> tuple[int, int]:
        """Its start and end on the device's clock. Waits for the end."""


class QUEUED_TIME(Protocol):
    """On a `COMMAND`: the driver also knows when it was queued, which ties the device's clock to the host's."""

    def queued_ns(self) -> int:
        """On the clock of `interval_ns`."""


@runtime_checkable
class COMMAND_TIMES(Protocol):
    """On a queue: the driver times each command, more exactly than an event pair around it."""

    def last_command(self) -> COMMAND: ...

    def collect_commands(self, into: list[COMMAND] | None) -> None:
        """Appends each later command to the list, until called with None."""


class HOLD(Protocol):
    """Keeps a queue from running while the host fills it. It can be used again."""

    def begin(self, queue: Any, limit_ms: float) -> None:
        """The hold gives up by itself at the limit, even if the host is blocked."""

    def release(self) -> None: ...

    def gave_up(self) -> bool:
        """Asked once the queue has passed the hold."""


@runtime_checkable
class HOLDS(Protocol):
    """On a context."""

    def create_hold(self) -> HOLD: ...


@runtime_checkable
class FOREIGN_QUEUES(Protocol):
    """On a context: other libraries share it, and have queues of their own.

    Each method is looked for by itself. The backend's queues then have `QUEUE_IDENTITY`.
    """

    def callers_queue(self) -> ForeignQueue | None:
        """The first of `callers_queues` that is not None. Each launch asks, so it must be quick."""

    def callers_queues(self) -> Sequence[ForeignQueue | None]:
        """The current queue of each such library in use. None stands for the default queue."""

    def recognise_queue(self, candidate: Any) -> ForeignQueue | None:
        """None if the object is no queue of this backend's."""

    def adopt_queue(self, handle: int, owner: object) -> QUEUE: ...

    def lend_queue(self, queue: Any) -> contextlib.AbstractContextManager[object]:
        """Makes the queue current in those libraries."""


class QUEUE_IDENTITY(Protocol):
    """On a queue: it is known again when another library hands it back."""

    identity: int
    """Its handle, as the number that `FOREIGN_QUEUES` gives for it."""


class MEMORY_KINDS(Protocol):
    """On a context: each method, if the device declares the `Feature` for it."""

    def allocate_pinned(self, num_bytes: int) -> MEMORY:
        """`HOST_MEMORY`, whose regions `QUEUE.copy` takes without waiting."""

    def allocate_unified(self, num_bytes: int) -> MEMORY:
        """`HOST_MEMORY` that kernels can use."""

    def allocate_mapped(self, num_bytes: int) -> MEMORY:
        """`EXPORTED_MEMORY`."""

    def import_mapped(self, fd: int, num_bytes: int) -> MEMORY: ...


class EXPORTED_MEMORY(Protocol):
    """On memory that another process can map."""

    def export_fd(self) -> int:
        """A new file descriptor, which the caller closes."""


class HOST_MEMORY(Protocol):
    """On memory that the host can reach."""

    is_always_on_host: bool
    """Whether the address also holds outside `on_host`."""

    def on_host(self, offset: int, num_bytes: int) -> contextlib.AbstractContextManager[int]:
        """Gives the address. spoc has already waited for the device."""


class FOREIGN_MEMORY(Protocol):
    """On a context: it can use other libraries' memory in place."""

    dlpack_device: tuple[int, int]

    def adopt_memory(self, address: int, num_bytes: int) -> MEMORY:
        """Its regions' offsets are addresses. It is never freed."""

    def index_holding(self, address: int) -> int:
        """The device that an address from `__cuda_array_interface__` belongs to."""


class PYOPENCL_ARRAYS(Protocol):
    """On a context: it exchanges arrays with pyopencl, without a copy. Each member is looked for by itself."""

    handle: Any
    """The `pyopencl.Context`."""

    def adopt_array(self, array: Any, queue: Any) -> tuple[MEMORY, int]:
        """A pyopencl array's memory, and the offset at which it starts. The queue waits for its pending work."""

    def make_array(
        self, queue: Any, memory: Any, offset: int, shape: tuple[int, ...], dtype: Any, owner: object
    ) -> Any:
        """A pyopencl array over the memory, which keeps `owner` alive. `queue` is a queue's handle."""


@runtime_checkable
class ALL_QUEUES(Protocol):
    """On a context: ordering against every queue, including those that spoc has never seen."""

    def make_all_wait(self, event: Any) -> None: ...
    def record_all(self, event: Any) -> None: ...


@runtime_checkable
class PERSISTING_CACHE(Protocol):
    """On a context: programs can pin cache lines, which a flush would not evict."""

    def release_persisting_lines(self) -> None: ...


class Activity(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    is_hold: bool


class ACTIVITY_LOG(Protocol):
    def take(self) -> list[Activity]:
        """Waits for the device. Gives the kernels, copies and fills since the last call, as they were queued."""

    def close(self) -> None: ...


@runtime_checkable
class ACTIVITY(Protocol):
    """On a context: the driver's own record of all work, whoever queued it."""

    def open_activity_log(self) -> ACTIVITY_LOG: ...


class Traced(NamedTuple):
    """Some of a driver's records. Times are on the clock of `time.perf_counter_ns`."""

    names: list[tuple[str, bool]]
    """Each name, and whether it is a kernel's."""
    commands: NDArray[np.int64]
    """Rows of: a position in `names`, the device's index, its stream's number, start, end, the call's id."""
    calls: NDArray[np.int64]
    """The host's calls that queued them, which may come in another batch. Rows of: id, native thread id, start, end."""
    lost: int


class TRACE(Protocol):
    def wait(self) -> None:
        """Until all devices in use are idle."""

    def flush(self) -> None:
        """Delivers finished records, without waiting."""

    def close(self) -> None:
        """Delivers the rest. Unfinished commands count as lost."""


@runtime_checkable
class TRACES(Protocol):
    """On a backend's module: a running record of all work on its devices, whoever queued it."""

    def open_trace(self, receive: Callable[[Traced], None]) -> TRACE | None:
        """None if there is no driver. It starts none. `receive` is called from any thread."""


@runtime_checkable
class RANGES(Protocol):
    """On a backend's module: its vendor's tools show named ranges of a host thread."""

    def range_markers(self) -> tuple[Callable[[bytes], object], Callable[[], object]] | None:
        """Push and pop; None if their library is absent."""


@runtime_checkable
class CAPTURE_RANGE(Protocol):
    """On a context: it tells an outside profiler when to collect. The calls do not nest."""

    def start_capture_range(self) -> None: ...
    def stop_capture_range(self) -> None: ...


class GRAPH(Protocol):
    def launch(self, queue: Any) -> None: ...
    def destroy(self) -> None: ...


class CAPTURE_STATUS(Protocol):
    """On a queue whose commands can be captured into a graph."""

    def is_capturing(self) -> bool:
        """Whether commands go into a graph now, and do not run."""


@runtime_checkable
class GRAPHS(Protocol):
    """On a context: it captures work into graphs. Its queues then have `CAPTURE_STATUS`."""

    def capture(self, queue: Any, work: Callable[[], object]) -> GRAPH: ...


class Telemetry(NamedTuple):
    throttled_by: tuple[str, ...] = ()
    other_processes: int = 0


@runtime_checkable
class TELEMETRY(Protocol):
    """On a backend's module."""

    def read_telemetry(self, index: int) -> Telemetry: ...
