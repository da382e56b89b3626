"""`autotune`: a kernel that tunes itself on the first call for each kind of arguments."""

import re
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from spoc import checks
from spoc.bounded import put_bounded
from spoc.compiler.kernel import Kernel
from spoc.compiler.pass_context import NOTHING_SET, PassContext
from spoc.compiler.source import SourceLike
from spoc.device import Device
from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.log import is_logging, log
from spoc.memory import Buffer
from spoc.memory.borrowing import device_of
from spoc.ops.core.plan_cache import PlanCache
from spoc.protocol import Dim3
from spoc.tuner import KernelTuner
from spoc.tuning import Problem
from spoc.tuning.engine import Engine, TuneRequest, refuse_during_capture
from spoc.tuning.problems.kernel import AnyReal, Size, TunedKernel, UserKernel, is_array
from spoc.tuning.problems.problem import spec_of
from spoc.tuning.problems.spec import ProblemSpec
from spoc.tuning.records import Params
from spoc.tuning.space import Constraint, constraint_list
from spoc.tuning.storage.keys import describe_run
from spoc.tuning.storage.winners import winning_params
from spoc.tuning.verifier import WinnerVerifier

_MAX_REMEMBERED = 4096

_Launch = tuple[Kernel, Any, Any, int]


def _next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _trait(value: Any) -> Hashable:
    """The properties of an argument that decide which launch a call uses."""
    if is_array(value):
        return str(value.dtype), tuple(value.shape), str(getattr(value, "device", "")), getattr(value, "_token", None)
    return "real" if isinstance(value, float | np.floating) else repr(value)


class Autotuned:
    """A kernel that tunes itself on the first call with each kind of arguments. `autotune` makes one.

    Call it with the kernel's arguments, and optionally `stream=`. Arrays must be on the device. The call queues the
    launch, and does not wait for it.
    """

    def __init__(
        self, describe: Callable[[Sequence[Any]], ProblemSpec], bucket: Callable[[int], Any] | None, tuner: Any
    ) -> None:
        self._describe = describe
        self._bucket = bucket
        self._tuner = tuner
        self._launches: dict[Hashable, _Launch] = {}
        self._lock = threading.RLock()
        self._verifiers: dict[Engine, WinnerVerifier] = {}

    def __call__(self, *args: Any, stream: Any = None) -> None:
        traits: list[Any] = []
        seen: list[int] = []
        for arg in args:
            kind = type(arg)
            if kind is Buffer:
                seen.append(id(arg))
                traits += arg._token, arg._shape, seen.index(seen[-1])  # a buffer given twice is another case
            else:
                traits.append(arg if kind is int else kind if kind is float else _trait(arg))
        if (context := PassContext.current()) is not NOTHING_SET:
            traits.append(context)
        key = tuple(traits)
        kernel, grid, block, shared_bytes = self._launches.get(key) or self._first_call(key, args, stream)
        kernel(*args, grid=grid, block=block, stream=stream, shared_bytes=shared_bytes)

    def params_for(self, *args: Any) -> dict[str, Any]:
        """The parameters that a call with these arguments uses. It tunes if that call would."""
        engine, problem = self._problem(args)
        return dict(self._choose(engine, problem, None))

    def _problem(self, args: Sequence[Any]) -> tuple[Engine, ProblemSpec]:
        device: Device | None = self._tuner.device if self._tuner else next(filter(None, map(device_of, args)), None)
        if device is None:
            raise ArgumentTypeError("An autotuned kernel needs a buffer among its arguments. Use spoc.to_device.")
        if strays := [at for at, arg in enumerate(args) if is_array(arg) and device_of(arg) is not device]:
            raise ArgumentTypeError(
                f"Argument {strays[0]} is not a buffer of {device.id}. Use spoc.to_device(device, array)."
            )
        return device._part(PlanCache).engine(self._tuner), self._describe(args)

    def _first_call(self, key: Hashable, args: Sequence[Any], stream: Any) -> _Launch:
        with self._lock:
            if key not in self._launches:
                engine, problem = self._problem(args)
                params = self._choose(engine, problem, stream)
                launch = cast(UserKernel, problem.tunable).launch(params, engine.device.backend)
                kernel = TunedKernel(engine.device, launch, engine.config.cache_dir).kernel
                put_bounded(
                    self._launches, key, (kernel, launch.grid, launch.block, launch.shared_bytes), _MAX_REMEMBERED
                )
            return self._launches[key]

    def _choose(self, engine: Engine, problem: ProblemSpec, stream: Any) -> Params:
        stored = engine.stored_params(problem, is_logged=False)
        if stored is None:
            if 0 in cast(Dim3, cast(UserKernel, problem.tunable).launch(problem.default).grid):
                return problem.default  # nothing is launched, so there is nothing to time
            if self._bucket and (borrowed := self._winner_of_bucket(engine, problem, self._bucket, stream)) is not None:
                return borrowed
        if not engine.config.enable_tuning:
            if is_logging():  # not before, since a bucket's winner might have served and not the default
                stored = engine.stored_params(problem)
            return stored or problem.default
        return engine.tune(TuneRequest(problem=problem, stream=stream, recheck=False)).best.params

    def _winner_of_bucket(
        self, engine: Engine, problem: ProblemSpec, bucket: Callable[[int], Any], stream: Any
    ) -> Params | None:
        """A stored winner for sizes in the same bucket, if it passes a check at these sizes.

        The check is needed because a winner may rely on its size, such as on `n % 256 == 0`.
        """

        def bucketed(arguments: str) -> str:
            return re.sub(r"\b\d+\b", lambda size: str(bucket(int(size[0]))), arguments)

        pool = engine.local_pool()
        tunable = problem.tunable
        wanted = describe_run(pool.device, problem)
        for run in engine.store.runs(family_key=wanted.family_key, device_key=wanted.device_key):
            is_near = run.finalists and bucketed(run.arguments) == bucketed(wanted.arguments)
            if is_near and (winner := winning_params(run, engine.config.min_improvement_threshold)) in problem.space:
                refuse_during_capture(pool, problem, stream)
                verifier = self._verifiers.setdefault(engine, WinnerVerifier(pool, engine.config))
                candidates = [winner] if tunable.is_verified else [problem.default, winner]
                if verifier.passes(problem, tunable.workload(), candidates):
                    log(f"{run.kernel}({wanted.arguments}): hit in the bucket of ({run.arguments}).")
                    return winner
        return None


def autotune(
    source: SourceLike,
    name: str,
    params: Mapping[str, Iterable[Any]],
    grid: Size,
    block: Size,
    constraints: Constraint | Iterable[Constraint] = (),
    *,
    buckets: bool | Callable[[int], Any] = False,
    tuner: KernelTuner | None = None,
    **options: Any,
) -> Autotuned:
    """Makes a kernel that tunes itself, on copies of its arguments, the first time that it gets each kind of them.

    Two calls share a winner if their buffers have the same shapes and dtypes, and their other arguments the same
    values. Floating-point arguments are the exception: a new value does not tune again, so `grid`, `block` and
    `constraints` cannot read them. Winners are stored, so later processes do not tune again.

    Args:
        source: The kernel's source, as for `compile_kernel`.
        name: The name of the kernel's function.
        params: The values to try for each parameter. The kernel sees each parameter as a macro.
        grid: The number of blocks, as for `Problem`. It can read the kernel's arguments by name.
        block: The number of threads in a block, in the same forms.
        constraints: Conditions that a candidate must meet, as for `Problem`.
        buckets: If true, sizes that round up to the same power of two share a winner, once it has passed a check at the
            new size. A function of a size groups the sizes for which it returns the same.
        tuner: Supplies the device, the budget and the store. By default, the device of the arguments is used with a
            default `TuningConfig`.
        **options: Any of `Problem`'s `expected`, `rtol`, `atol`, `outputs`, `default`, `shared_bytes`, `defines`,
            `include_dirs`, `objective`, `key` and `compiler_options`. Here `expected` must be a function of the
            arguments.

    Returns:
        A function of the kernel's arguments. A call raises `TuningError` if no candidate works, and `UnsupportedError`
            if it would have to tune while a CUDA graph is being captured.
    """
    if not isinstance(tuner, KernelTuner | None):
        raise ArgumentTypeError(f"tuner must be a KernelTuner, not {type(tuner).__name__}.")
    if not isinstance(buckets, bool):
        checks.function("buckets", buckets)
    if unknown := options.keys() - {
        "expected",
        "rtol",
        "atol",
        "outputs",
        "default",
        "shared_bytes",
        "defines",
        "include_dirs",
        "objective",
        "key",
        "compiler_options",
    }:
        raise ArgumentTypeError(f"autotune takes no argument {', '.join(sorted(unknown))}. See help(spoc.autotune).")
    if options.get("expected") is not None and not callable(options["expected"]):
        raise ArgumentError("For autotune, expected must be a function of the arguments, since they differ by call.")
    if not isinstance(params, Mapping):
        raise ArgumentTypeError(f'params must be a dict such as {{"BLOCK": [64, 128]}}, not {params!r}.')
    # Iterators are listed now, since each new kind of arguments reads them again.
    values = {key: list(v) if hasattr(v, "__next__") else v for key, v in params.items()}
    rules = constraint_list(constraints)

    def describe(args: Sequence[Any]) -> ProblemSpec:
        args = [AnyReal(arg) if isinstance(arg, float | np.floating) else arg for arg in args]
        return spec_of(Problem(source, name, args, values, rules, grid, block, **options))

    return Autotuned(describe, _next_power_of_two if buckets is True else buckets or None, tuner)
