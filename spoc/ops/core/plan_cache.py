"""Choosing what an operation runs: its stored winner, or its default."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

from spoc import options
from spoc.bounded import put_bounded
from spoc.compiler.plan import LoadedPlan, Plan
from spoc.device import Device, Stream
from spoc.errors import WrongDeviceError
from spoc.ops.core.switching import load_shown
from spoc.tuning import TuningConfig
from spoc.tuning.engine import Engine, TuneRequest, engine_of
from spoc.tuning.problems.spec import ProblemSpec
from spoc.tuning.records import Params

_MAX_REMEMBERED = 1024
# How soon another process's tuning is noticed.
_POLL_SECS = 1.0


class _CachedPlan(NamedTuple):
    """What one kind of call runs. It holds until the store changes, or it is time to look there again."""

    params: Params
    plan: LoadedPlan
    is_tuned: bool
    generation: int
    look_again_at: float


class PlanCache:
    """A device's record of what each recent call ran, so that a repeat needs neither the store nor the compiler."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._default_engines: dict[Path, Engine] = {}
        self._plans: dict[Hashable, _CachedPlan] = {}
        self._lock = threading.Lock()

    def engine(self, tuner: object) -> Engine:
        """The engine that a `tuner=` argument means on this device."""
        if tuner is None:
            folder = options.default_cache_dir()
            if folder not in self._default_engines:
                self._default_engines[folder] = Engine(TuningConfig(cache_dir=folder), self._device)
            return self._default_engines[folder]
        engine = engine_of(tuner)
        if engine.device is not self._device:
            raise WrongDeviceError(
                f"The tuner is for another device, {engine.device.id}, and the buffers are on {self._device.id}. "
                "Use KernelTuner.for_backend(buffer.device)."
            )
        return engine

    def choose(
        self,
        call: Hashable,
        as_problem: Callable[[], ProblemSpec],
        plan: Callable[[Params], Plan],
        tuner: object,
        tune: bool,
        stream: Stream,
    ) -> LoadedPlan:
        engine = self.engine(tuner)
        key = (call, engine.config.cache_dir, engine.config.min_improvement_threshold)
        now = time.monotonic()
        last = self._plans.get(key)
        if last and last.generation == engine.store.generation and now < last.look_again_at and last.is_tuned >= tune:
            return last.plan
        problem = as_problem()
        generation = engine.store.generation
        stored = (
            engine.tune(TuneRequest(problem=problem, stream=stream)).best.params
            if tune and engine.config.enable_tuning
            else engine.stored_params(problem)
        )
        params = stored or problem.default
        loaded = (
            last.plan
            if last and last.params == params
            else load_shown(self._device, plan(params), engine.config.cache_dir)
        )
        with self._lock:
            look_again_at = math.inf if stored else now + _POLL_SECS
            cached = _CachedPlan(params, loaded, stored is not None, generation, look_again_at)
            put_bounded(self._plans, key, cached, _MAX_REMEMBERED)
        return loaded
