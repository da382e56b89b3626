"""A compiled kernel, and its checked launch."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from spoc.abilities import LAUNCHERS, Launcher, has_ability, plain_format
from spoc.bounded import put_bounded
from spoc.checks import whole_number
from spoc.compiler.arguments import check_pointer, converter_for
from spoc.compiler.resources import USUAL_BLOCK, Resources, resources_in
from spoc.device import Device, Stream, release_with, stream_for
from spoc.errors import ArgumentTypeError, LaunchError, SpocError
from spoc.memory.borrowing import Loan
from spoc.memory.ordering import Use, submit
from spoc.protocol import Binary, Dim3, Parameter, Passing

Extent: TypeAlias = int | tuple[int, ...] | list[int]

_MAX_LAUNCHERS = 64
_PACKING_ERRORS = (struct.error, OverflowError, TypeError)


def as_dim3(name: str, extent: Any, minimum: int) -> Dim3:
    sizes = extent if isinstance(extent, tuple | list) else (extent,)
    if not 1 <= len(sizes) <= 3:
        raise LaunchError(f"{name} must be one, two or three numbers, not {extent!r}.")
    x, y, z = (*(whole_number(name, size, minimum) for size in sizes), 1, 1)[:3]
    return x, y, z


def _use(parameter: Parameter) -> Use:
    if parameter.passing is not Passing.POINTER:
        return Use.NONE
    return Use.READ if parameter.is_const else Use.WRITE


class Kernel:
    """A compiled kernel that is loaded on a device. `compile_kernel` makes one.

    `kernel(*args, grid, block, stream=None, shared_bytes=0)` queues a launch, and returns without waiting.

    A pointer parameter takes a buffer, another library's array on the same device, or None. Other parameters take
    numbers, tuples for vectors, and attrs instances or NumPy records for structs. On every backend `grid` counts blocks
    and `block` counts threads, each as one to three numbers. A grid with a 0 launches nothing. `shared_bytes` is the
    dynamic shared memory for each block, and `stream` is by default the current stream.

    A call raises `ArgumentTypeError` if the arguments do not match the parameters, `WrongDeviceError` for a buffer of
    another device, and `LaunchError` if the sizes exceed the device's limits.
    """

    def __init__(self, device: Device, name: str, binary: Binary, text: str, is_verbose: bool = False) -> None:
        self.device = device
        """The device that it is loaded on."""
        self.name = name
        """The name of its function, as given to `compile_kernel`."""
        self.log = f"{binary.log}\n{binary.report}".strip() if is_verbose else binary.log
        """The compiler's warnings. With `tl.enable_ptxas_verbose_output`, also NVIDIA's report of its resources."""
        self._binary = binary
        self._profiled_as: str | None = name
        with device._lock:
            self._function = device._context.load(binary, text)
        release_with(self, self._function.destroy)
        self._parameters = parameters = [p for p in binary.parameters if p.passing is not Passing.LOCAL]
        self._uses = [_use(parameter) for parameter in parameters]
        self._labels = [
            f"{name}: parameter {p.name!r}" if p.name else f"{name}: argument {at}" for at, p in enumerate(parameters)
        ]
        self._launchers: dict[Any, Launcher] = {}
        # For each pointer, the tokens of the buffers that have passed its check.
        self._pointers: list[tuple[int, set[object]]] = [(at, set()) for at, use in enumerate(self._uses) if use]
        self._converters = {
            at: converter_for(self._labels[at], p) for at, p in enumerate(parameters) if not self._uses[at]
        }
        # A backend's own launcher packs plain numbers itself, and that is their check.
        self._formats = [plain_format(p) if has_ability(self._function, LAUNCHERS) else None for p in parameters]
        self._always_converted = [(at, convert) for at, convert in self._converters.items() if not self._formats[at]]

    @property
    def resources(self) -> Resources:
        """The registers and shared memory that it uses, its spills, and its occupancy."""
        function = self._function
        most = min(function.max_threads_per_block, USUAL_BLOCK)
        block = math.prod(function.required_block) if function.required_block else most
        return resources_in(self._binary.report, self._binary.symbol, block, function.static_shared_bytes)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(p.name for p in self._parameters)}) on {self.device.id}>"

    def __call__(self, *args: Any, grid: Extent, block: Extent, stream: Any = None, shared_bytes: int = 0) -> None:
        """`grid` counts blocks and `block` threads, on every backend. A grid with a 0 launches nothing."""
        # A launch like an earlier one takes this short way. Anything else, errors too, takes the long one.
        device, values = self.device, list(args)
        try:
            launcher = self._launchers[grid, block, shared_bytes]
            for at, passed in self._pointers:
                if (buffer := args[at]) is None:
                    continue
                if buffer._token not in passed:
                    raise KeyError
                values[at] = buffer._region
            for at, convert in self._always_converted:
                values[at] = convert(args[at])
        except (LookupError, AttributeError, TypeError, SpocError):
            launcher = None
        if launcher is not None and len(args) == len(self._uses):
            chosen = device.current_stream if stream is None else stream_for(device, stream)
            try:
                with device._lock:
                    if chosen._is_sole and Stream._recorder is None:
                        return launcher(chosen._queue, values)
                    if chosen._is_sole and self._profiled_as and (record := Stream._recorder):
                        return record(chosen, self._profiled_as, launcher, (chosen._queue, values))
                return submit(chosen, self._profiled_as, launcher, (chosen._queue, values), args, self._uses)
            except _PACKING_ERRORS:
                pass
        return self.bind(*args, grid=grid, block=block, stream=stream, shared_bytes=shared_bytes)()

    def bind(
        self, *args: Any, grid: Extent, block: Extent, stream: Any = None, shared_bytes: int = 0
    ) -> Callable[..., None]:
        """Checks a launch once, and returns a function that repeats it.

        The arguments are those of a call. The function that is returned takes only `stream=`.
        """
        if len(args) != len(self._parameters):
            raise self._wrong_count(len(args))
        device = self.device
        name = self._profiled_as
        uses = self._uses
        bound_stream = None if stream is None else stream_for(device, stream)
        loan = Loan(device, [arg if use else None for arg, use in zip(args, uses, strict=True)], bound_stream)
        args = tuple(buffer if use else arg for arg, buffer, use in zip(args, loan.values, uses, strict=True))
        values = self._checked_values(args)
        launcher = self._launcher(grid, block, shared_bytes)

        def launch(stream: Any = bound_stream) -> None:
            chosen = device.current_stream if stream is None else stream_for(device, stream)
            if launcher is None:
                return None
            with device._lock:
                if chosen._is_sole and Stream._recorder is None:
                    return launcher(chosen._queue, values)
            return submit(chosen, name, launcher, (chosen._queue, values), args, uses)

        def launch_on_loan(stream: Any = bound_stream) -> None:
            loan.stream = stream_for(device, stream)
            with loan:
                launch(loan.stream)

        launch.kernel = self  # type: ignore[attr-defined]  # or it could be unloaded
        return launch_on_loan if loan.borrowed else launch

    def _checked_values(self, args: Sequence[Any]) -> list[Any]:
        values = []
        pointers = dict(self._pointers)
        for at, (arg, parameter) in enumerate(zip(args, self._parameters, strict=True)):
            if at not in pointers:
                packed = self._converters[at](arg)
                code = self._formats[at]
                values.append(struct.unpack(f"={code}", packed)[0] if code else packed)
            elif arg is None:
                values.append(None)
            else:
                check_pointer(self.device, self._labels[at], parameter, arg)
                pointers[at].add(arg._token)
                values.append(arg._region)
        return values

    def _wrong_count(self, count: int) -> ArgumentTypeError:
        names = [p.name or f"argument {position}" for position, p in enumerate(self._parameters)]
        missing = f" Missing: {', '.join(names[count:])}." if count < len(names) else ""
        return ArgumentTypeError(
            f"{self.name} takes {len(names)} arguments ({', '.join(names)}), and got {count}.{missing}"
        )

    def _launcher(self, grid: Any, block: Any, shared_bytes: Any) -> Launcher | None:
        sizes = self._checked_sizes(grid, block, shared_bytes)
        function = self._function
        if 0 in sizes[0]:
            return None

        def through_queue(queue: Any, values: Sequence[Any]) -> None:
            queue.launch(function, *sizes, values)

        with self.device._lock:
            launcher: Launcher = function.launcher(*sizes) if has_ability(function, LAUNCHERS) else through_queue
            if not isinstance(grid, list) and not isinstance(block, list):
                put_bounded(self._launchers, (grid, block, shared_bytes), launcher, _MAX_LAUNCHERS)
        return launcher

    def _checked_sizes(self, grid: Any, block: Any, shared_bytes: Any) -> tuple[Dim3, Dim3, int]:
        grid, block = as_dim3("grid", grid, 0), as_dim3("block", block, 1)
        shared_bytes = whole_number("shared_bytes", shared_bytes, 0)
        info = self.device.info
        function = self._function
        if function.required_block not in (None, block):
            raise LaunchError(
                f"{self.name} declares reqd_work_group_size{function.required_block}, and got block={block}. "
                "Launch it with the declared block."
            )
        threads = math.prod(block)
        limit = min(info.max_threads_per_block, function.max_threads_per_block)
        if threads > limit:
            raise LaunchError(
                f"{self.name}: a block of {threads} threads is over the limit of {limit} for this kernel on "
                f"{info.id}. Use a smaller block."
            )
        for name, sizes, limits in (("block", block, info.max_block), ("grid", grid, info.max_grid)):
            if any(size > most for size, most in zip(sizes, limits, strict=True)):
                raise LaunchError(
                    f"{self.name}: {name}={sizes} is over the limit of {limits} on {info.id}. "
                    f"Use a smaller {name}, or spread it over the other axes."
                )
        if function.static_shared_bytes + shared_bytes > info.max_shared_bytes:
            raise LaunchError(
                f"{self.name}: shared_bytes={shared_bytes}, with the {function.static_shared_bytes} that the kernel "
                f"declares, is over the limit of {info.max_shared_bytes} bytes on {info.id}. Use smaller tiles."
            )
        return grid, block, shared_bytes


def uses_of(kernel: Kernel) -> Sequence[Use]:
    """For each argument, whether the kernel reads or may write the memory that it points to."""
    return kernel._uses
