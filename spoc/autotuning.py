"""`autotune`: a kernel that tunes itself on the first call for each kind of arguments."""

import re
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

from spoc import checks
from spoc.compiler.build import build_kernel
from spoc.compiler.kernel import Kernel
from spoc.compiler.plan import Plan
from spoc.compiler.source import SourceLike
from spoc.device import Device
from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.memory import Buffer
from spoc.memory.borrowing import device_of
from spoc.ops.operation import Choices
from spoc.tuning import Problem
from spoc.tuning.engine import Engine, chosen_finalist
from spoc.tuning.keys import describe_run
from spoc.tuning.records import Params
from spoc.tuning.runner import Failure, Runner
from spoc.tuning.space import Constraint
from spoc.tuning.user_kernel import Size, UserKernel, is_array

_MOST_REMEMBERED = 4096

Launch = tuple[Kernel, Any, Any, int]


def _next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _trait(value: Any) -> Hashable:
    """What decides an argument's launch. A real number's value does not."""
    if is_array(value):
        return str(value.dtype), tuple(value.shape), str(getattr(value, "device", "")), getattr(value, "_token", None)
    kind: Any = type(value)
    return int(value) if hasattr(value, "__index__") else kind


class Autotuned:
    """From `autotune`. Call it with the kernel's arguments."""

    def __init__(
        self, describe: Callable[[Sequence[Any]], Problem], bucket: Callable[[int], Any] | None, tuner: Any
    ) -> None:
        self._describe, self._bucket, self._tuner = describe, bucket, tuner
        self._launches: dict[Hashable, Launch] = {}
        self._lock = threading.RLock()

    def __call__(self, *args: Any, stream: Any = None) -> None:
        traits: list[Any] = []
        for arg in args:
            kind = type(arg)
            if kind is Buffer:
                traits += arg._token, arg._shape
            else:
                traits.append(arg if kind is int else kind if kind is float else _trait(arg))
        key = tuple(traits)
        kernel, grid, block, shared_bytes = self._launches.get(key) or self._first_call(key, args, stream)
        kernel(*args, grid=grid, block=block, stream=stream, shared_bytes=shared_bytes)

    def params_for(self, *args: Any) -> dict[str, Any]:
        """The parameters that a call with these arguments uses. It tunes if that call would."""
        engine, problem = self._problem(args)
        return dict(self._choose(engine, problem, None))

    def _problem(self, args: Sequence[Any]) -> tuple[Engine, Problem]:
        device: Device | None = self._tuner.device if self._tuner else next(filter(None, map(device_of, args)), None)
        if device is None:
            raise ArgumentTypeError("An autotuned kernel needs a buffer among its arguments. Use spoc.to_device.")
        if strays := [at for at, arg in enumerate(args) if is_array(arg) and device_of(arg) is not device]:
            raise ArgumentTypeError(
                f"Argument {strays[0]} is not a buffer of {device.id}. Use spoc.to_device(device, array)."
            )
        return device._part(Choices).engine(self._tuner), self._describe(args)

    def _first_call(self, key: Hashable, args: Sequence[Any], stream: Any) -> Launch:
        with self._lock:
            if key not in self._launches:
                engine, problem = self._problem(args)
                device, target = engine.device, cast(UserKernel, problem._target)
                launch = target.launch(self._choose(engine, problem, stream))
                ((text, name),) = Plan((launch,)).texts(device.info.language)
                if len(self._launches) >= _MOST_REMEMBERED:
                    del self._launches[next(iter(self._launches))]
                kernel = build_kernel(device, text, name, engine.config.cache_dir)
                self._launches[key] = kernel, launch.grid, launch.block, launch.shared_bytes
            return self._launches[key]

    def _choose(self, engine: Engine, problem: Problem, stream: Any) -> Params:
        if self._bucket and engine._stored_params(problem) is None:
            borrowed = _winner_of_bucket(engine, problem, self._bucket, stream)
            if borrowed is not None:
                return borrowed
        if not engine.config.enable_tuning:
            return engine._stored_params(problem) or problem.default
        return engine._tune(problem, stream=stream).best.params


def _winner_of_bucket(engine: Engine, problem: Problem, bucket: Callable[[int], Any], stream: Any) -> Params | None:
    """A winner for sizes near these, if it is also right for these. It may need `n % 256 == 0`, say."""

    def bucketed(arguments: str) -> str:
        return re.sub(r"\b\d+\b", lambda size: str(bucket(int(size[0]))), arguments)

    wanted = describe_run(engine.device, problem)
    for run in engine._store.runs(family_key=wanted.family_key, device_key=wanted.device_key):
        if run.finalists and bucketed(run.arguments) == bucketed(wanted.arguments):
            winner: Params = run.finalists[chosen_finalist(run, engine.config.min_improvement_threshold)]["params"]
            if winner in problem.space:
                engine._refuse_during_capture(problem, stream)
                if _passes(engine, problem, winner):
                    return winner
    return None


def _passes(engine: Engine, problem: Problem, params: Params) -> bool:
    """On guarded copies, in this process: starting a worker would cost what the bucket is meant to save."""
    runner = Runner(engine.device, engine.config.cache_dir, watch=lambda _: None)
    candidates = [params] if problem._target.is_verified else [problem.default, params]
    try:
        runner.check(problem._target.workload(), [problem._target.candidate(engine.device, c) for c in candidates])
    except (Failure, ArgumentError):
        return False
    return True


def autotune(
    source: SourceLike,
    name: str,
    params: Mapping[str, Iterable[Any]],
    grid: Size,
    block: Size,
    constraints: Constraint | Iterable[Constraint] = (),
    *,
    buckets: bool | Callable[[int], Any] = False,
    tuner: Engine | None = None,
    **options: Any,
) -> Autotuned:
    """A kernel that is tuned, on copies of the arguments, on the first call for each key.

    The key is the buffers' shapes and dtypes, and the whole numbers' values. With `buckets`, sizes that
    round up to the same power of two (or that a function maps alike) share a winner, once it has passed
    its check at the new size. `grid`, `block` and `constraints` can read the kernel's arguments by name.
    `options` are `Problem`'s; `expected` must be a function of the arguments.
    """
    if not isinstance(tuner, Engine | None):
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
    }:
        raise ArgumentTypeError(f"autotune takes no argument {', '.join(sorted(unknown))}. See help(spoc.autotune).")
    if options.get("expected") is not None and not callable(options["expected"]):
        raise ArgumentError("For autotune, expected must be a function of the arguments, since they differ by call.")
    if not isinstance(params, Mapping):
        raise ArgumentTypeError(f'params must be a dict such as {{"BLOCK": [64, 128]}}, not {params!r}.')
    # Iterators would be spent by the first key.
    values = {key: list(v) if hasattr(v, "__next__") else v for key, v in params.items()}
    rules = constraints if isinstance(constraints, str) or callable(constraints) else list(constraints)

    def describe(args: Sequence[Any]) -> Problem:
        problem = Problem(source, name, args, values, rules, grid, block, **options)
        cast(UserKernel, problem._target).ignores_real_values = True
        return problem

    return Autotuned(describe, _next_power_of_two if buckets is True else buckets or None, tuner)
