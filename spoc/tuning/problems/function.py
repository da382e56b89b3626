"""A function that builds candidates (with Triton, TileLang or CuPy, say), as something to tune."""

import functools
import importlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from spoc import checks
from spoc.checking.outputs import outputs_of
from spoc.checking.tolerance import Tolerance
from spoc.compiler.pass_context import PassContext
from spoc.device import Device
from spoc.discovery import get_device
from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.memory import Buffer, to_device
from spoc.tuning.device_lock import IN_WORKER, POOLED
from spoc.tuning.messages import FunctionWorkload
from spoc.tuning.problems.compile_options import InContext, described
from spoc.tuning.problems.kernel import key_text
from spoc.tuning.records import Params


class UserFunction:
    operation = ""
    is_callable = True

    def __init__(self, build: Any, name: str | None, key: Any, expected: Any, tolerance: Tolerance) -> None:
        checks.function("build", build)
        if key is None:
            raise ArgumentError(
                "With build=, spoc cannot see what the function depends on, so it needs a key= for the store, "
                'such as key=("my_matmul", version, m, n, k).'
            )
        self._build, self._expected, self._tolerance = build, expected, tolerance
        self.name = name or getattr(build, "__name__", "function")
        self.arguments = key_text(key)
        self.is_verified = expected is not None

    def family(self, device: Device) -> object:
        return ["callable", self.name]

    def identity(self, device: Device) -> object:
        return [
            self.arguments,
            self.is_verified,
            self._tolerance.rtol,
            self._tolerance.atol,
            *described(PassContext.current()),
        ]

    def geometry(self, params: Params) -> object:
        return None

    def candidate(self, device: Device, params: Params) -> Params:
        return params

    def workload(self) -> FunctionWorkload:
        expected = self._expected() if callable(self._expected) else self._expected
        outputs = None if expected is None else outputs_of(expected)
        return FunctionWorkload(
            pickled_build=_pickle(InContext(self._build, PassContext.current())),
            expected=outputs,
            tolerance=self._tolerance,
        )

    def loader(self, device: Device, params: Params, cache_dir: Path) -> Callable[[], Callable[..., Any]]:
        return functools.partial(InContext(self._build, PassContext.current()), dict(params))


def _jit_again(function: Any) -> Any:
    return importlib.import_module("triton").jit(function)


def _device_here(device_id: str) -> Device:
    """Among many devices, each worker puts the buffers on its own."""
    return get_device(None if os.environ.get(IN_WORKER) == POOLED else device_id)


def _pickle(build: Any) -> bytes:
    import cloudpickle

    # One copy of each allocation, so that its views still share memory in the worker.
    wholes: dict[object, Buffer] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Device):
                return _device_here, (value.id,)
            if isinstance(value, Buffer):
                lease = value._lease
                if lease is None or value._stop > lease.block.num_bytes or wholes.get(lease) is value:
                    return to_device, (value.device, value.numpy())
                if lease not in wholes:
                    wholes[lease] = type(value)(
                        value.stream, lease, 0, (lease.block.num_bytes,), np.dtype("u1"), value.kind
                    )
                return Buffer._view, (wholes[lease], value._start, value.shape, value.dtype)
            # Triton's kernels hold locks and loaded modules.
            if type(value).__name__ == "JITFunction" and type(value).__module__.startswith("triton."):
                return _jit_again, (value.fn,)
            return super().reducer_override(value)

    try:
        Pickler(file := io.BytesIO()).dump(build)
    except Exception as error:
        raise ArgumentTypeError(
            f"build cannot be sent to a worker process: {error}. Create compiled kernels, streams and open "
            "files inside build, not outside it."
        ) from error
    return file.getvalue()
