"""A compiled kernel, and its checked launch."""

import math
from operator import call
from typing import Any, TypeAlias

from spoc.checks import whole_number
from spoc.compiler.arguments import converter_for
from spoc.device import Device, Stream, release_with, stream_for
from spoc.errors import ArgumentTypeError, LaunchError
from spoc.memory.ordering import Use, submit
from spoc.protocol import Binary, Dim3, Parameter, Passing

Extent: TypeAlias = int | tuple[int, ...] | list[int]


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
    """From `compile_kernel`. Calling it queues a launch, and returns without waiting."""

    def __init__(self, device: Device, name: str, binary: Binary, text: str) -> None:
        self.device = device
        self.name = name
        self.log = binary.log
        with device._lock:
            self._function = device._context.load(binary, text)
        release_with(self, self._function.destroy)
        self._parameters = [p for p in binary.parameters if p.passing is not Passing.LOCAL]
        self._labels = [
            f"{name}: parameter {p.name!r}" if p.name else f"{name}: argument {position}"
            for position, p in enumerate(self._parameters)
        ]
        self._converters = [
            converter_for(device, *pair) for pair in zip(self._labels, self._parameters, strict=True)
        ]
        self._uses = [_use(parameter) for parameter in self._parameters]
        # The last launch's sizes as given, and as checked. Most launches repeat them.
        self._sizes: tuple[Any, tuple[Dim3, Dim3, int]] = None, ((0, 0, 0), (0, 0, 0), 0)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(p.name for p in self._parameters)}) on {self.device.id}>"

    def __call__(
        self, *args: Any, grid: Extent, block: Extent, stream: Stream | None = None, shared_bytes: int = 0
    ) -> None:
        """`grid` counts blocks and `block` threads, on every backend. A grid with a 0 launches nothing."""
        if len(args) != len(self._converters):
            raise self._wrong_count(len(args))
        values = list(map(call, self._converters, args))
        given, checked = self._sizes
        if given != (grid, block, shared_bytes):
            checked = self._check_sizes(grid, block, shared_bytes)
            if not isinstance(grid, list) and not isinstance(block, list):  # which can change in place
                self._sizes = (grid, block, shared_bytes), checked
        stream = self.device.current_stream if stream is None else stream_for(self.device, stream)
        if 0 not in checked[0]:
            submit(
                stream, self.name, stream._queue.launch, (self._function, *checked, values), args, self._uses
            )

    def _wrong_count(self, count: int) -> ArgumentTypeError:
        names = [p.name or f"argument {position}" for position, p in enumerate(self._parameters)]
        missing = f" Missing: {', '.join(names[count:])}." if count < len(names) else ""
        return ArgumentTypeError(
            f"{self.name} takes {len(names)} arguments ({', '.join(names)}), and got {count}.{missing}"
        )

    def _check_sizes(self, grid: Any, block: Any, shared_bytes: Any) -> tuple[Dim3, Dim3, int]:
        grid, block = as_dim3("grid", grid, 0), as_dim3("block", block, 1)
        shared_bytes = whole_number("shared_bytes", shared_bytes, 0)
        info, function = self.device.info, self._function
        if function.required_block not in (None, block):
            raise LaunchError(
                f"{self.name} declares reqd_work_group_size{function.required_block}, and got block={block}. "
                "Launch it with the declared block."
            )
        threads, limit = math.prod(block), min(info.max_threads_per_block, function.max_threads_per_block)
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
