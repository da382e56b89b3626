"""The worker's side of a trial: run a candidate, check it, and time it for as long as it may win."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from spoc.abilities import Telemetry
from spoc.bench.comparing import interleave
from spoc.bench.measurement import Measurement, summarise
from spoc.bench.sampler import Sample, Sampler
from spoc.bench.session import open_session
from spoc.bench.stopping import Deadline, warm_up
from spoc.checking.checksum import checksum
from spoc.checking.outputs import DeviceOutputs, Outputs, to_host
from spoc.checking.tolerance import find_difference
from spoc.compiler.plan import Plan
from spoc.device import Device, compiler_of
from spoc.errors import CompileError, DeviceError, OutOfMemoryError, SpocError
from spoc.protocol import DeviceKind
from spoc.tuning.messages import (
    FINALIST_MAX_RATIO,
    Compiled,
    Expected,
    KernelWorkload,
    RanOnWrongDevice,
    TrialFailed,
    TrialOptions,
    TrialTiming,
    Workload,
)
from spoc.tuning.records import TrialStatus
from spoc.tuning.worker.candidates import FunctionHarness, KernelHarness, Runnable

# A candidate is dropped once its best sample is this many times the leader's, by its count of samples.
_PRUNE_RATIOS = {1: 2.0, 2: 1.3, 3: 1.15, 5: 1.08}
_CPU_SETTLING_TIMEOUT_MS = 40.0
_LONGER_THAN_A_STALL_MS = 50.0
_WAKING_BUDGET_MS = 400.0
_FLUSH_ELEMENT_BYTES = 4
_HEARTBEAT_SECS = 0.02


class Evaluator:
    """Compiles, checks and times candidates inside a worker. Its public methods are the worker's commands.

    `watch(secs)` tells the parent how long to wait for the next message before it stops the worker. None restores the
    usual limit.
    """

    def __init__(self, device: Device, cache_dir: Path, watch: Callable[[float | None], None]) -> None:
        self._device = device
        self._cache_dir = cache_dir
        self._watch = watch
        self._expected: Expected | None = None
        self._accepted: frozenset[object] = frozenset()
        self._runs = 0

    def compile(self, plan: Plan) -> Compiled:
        try:
            return Compiled(plan, plan.compile(compiler_of(self._device), self._device.info.language, self._cache_dir))
        except SpocError as error:
            message = error.log if isinstance(error, CompileError) else ""
            raise TrialFailed(TrialStatus.COMPILE_ERROR, message or str(error)) from None

    def set_up(self, workload: Workload) -> None:
        """Puts a workload on the device, and prepares the timer."""
        self._use(workload)
        with open_session(self._device, "event", _FLUSH_ELEMENT_BYTES) as session:
            session.sampler(session.timer.empty_kernel, own_streams_only=True).take()  # compiles the timer's kernels
            session.timer.state.offsets.clear()  # they were measured beside compilers, at low clocks

    def check(self, workload: Workload, candidates: Sequence[Any], options: TrialOptions) -> None:
        """Raises a `TrialFailed` unless each candidate is right. Nothing is timed."""
        try:
            self._use(workload)
            for candidate in candidates:
                if isinstance(candidate, Plan):
                    candidate = self.compile(candidate)
                else:
                    self.build(candidate, options)
                _, reference = self._load_and_check(candidate, options)
                self._expected = self._expected if reference is None else reference
        except Exception as error:
            raise self._failure_for(error) from None

    def _use(self, workload: Workload) -> None:
        self._expected = workload.expected
        self._tolerance = workload.tolerance
        self._accepted = frozenset()
        self._harness: Any
        if isinstance(workload, KernelWorkload):
            self._harness = KernelHarness(self._device, workload)
        else:
            self._harness = FunctionHarness(self._device, workload)

    def build(self, params: Any, options: TrialOptions) -> None:
        """Builds a function and calls it once, since it may compile in its first call.

        The trial's time limit applies only to the wait for the device after that.
        """
        try:
            self._harness.build(params)()
        except Exception as error:
            failure = self._failure_for(error)
            status = failure.status if failure.status is TrialStatus.CRASHED else TrialStatus.COMPILE_ERROR
            raise TrialFailed(status, failure.message) from None
        self._watch(options.timeout_secs + _compile_allowance(params))
        try:
            self._device.synchronize()
        except DeviceError as error:
            raise self._failure_for(error) from None

    def trial(self, candidate: Any, options: TrialOptions) -> TrialTiming:
        """Checks one candidate and times it. Any failure of the candidate's is raised as a `TrialFailed`."""
        try:
            runnable, reference = self._load_and_check(candidate, options)
            measurement, runs = self._time(runnable, options)
            if options.leader_ms is None or min(measurement.samples_ms) < FINALIST_MAX_RATIO * options.leader_ms:
                self._check_inputs(runnable, options)
        except Exception as error:
            raise self._failure_for(error) from None
        if reference is not None:
            self._expected = reference
        return TrialTiming(measurement, runs, reference, self._accepted)

    def final(
        self, candidates: Sequence[Any], options: TrialOptions, budget_ms: float, min_rounds: int
    ) -> list[Measurement]:
        """Checks the finalists, and times them in turn, round after round."""
        try:
            # Checked again, since some may come from an earlier process, with other values.
            runnables = [self._load_and_check(candidate, options)[0] for candidate in candidates]
            self._watch(options.timeout_secs + sum(map(_compile_allowance, candidates)))
            with open_session(self._device, "event", _FLUSH_ELEMENT_BYTES) as session:
                samplers = [self._sampler(session, runnable, options) for runnable in runnables]
                budget = Deadline(budget_ms)
                session.was_asleep = options.is_asleep
                warm_up(session, samplers, budget)
                samples = interleave(samplers, 0.005, budget, min_rounds)
        except Exception as error:
            raise self._failure_for(error) from None
        return [summarise(*pair, 1.0, Telemetry()) for pair in zip(samplers, samples, strict=True)]

    def _load_and_check(self, candidate: Any, options: TrialOptions) -> tuple[Runnable, Outputs | None]:
        """Runs a candidate once and checks it. If there is no reference yet, it also returns the outputs."""
        runnable = self._harness.load(candidate)
        self._accepted |= options.accepted
        for may_retry in (True, False):
            self._watch(options.timeout_secs + _compile_allowance(candidate))
            results = runnable.run_afresh()
            self._watch(None)
            self._check_bounds()
            reference = None if self._expected is not None else {at: to_host(v).copy() for at, v in results.items()}
            difference = self._difference(results) if reference is None else self._harness.unwritten(reference)
            if difference is None:
                break
            # An earlier candidate's stray write must not be blamed on this one.
            if not (runnable.repair() and may_retry):
                raise TrialFailed(TrialStatus.WRONG_RESULT, difference)
        return runnable, reference

    def _check_inputs(self, runnable: Runnable, options: TrialOptions) -> None:
        """Fails a candidate that writes to a const argument. It reads every input, so only likely winners get it."""
        if runnable.repair():  # an earlier candidate may have done it, so this one runs again
            self._watch(options.timeout_secs)
            runnable.run_afresh()
            self._watch(None)
            if runnable.repair():
                raise TrialFailed(TrialStatus.OUT_OF_BOUNDS, "It wrote to an argument that it declares const.")

    def _check_bounds(self) -> None:
        if overrun := self._harness.overrun():
            raise TrialFailed(TrialStatus.OUT_OF_BOUNDS, overrun)

    def _difference(self, results: DeviceOutputs) -> str | None:
        noun = "Result" if self._harness.is_foreign else "Argument"
        for position, expected in (self._expected or {}).items():
            if position not in results or results[position].size != expected.size:
                found = f"has shape {results[position].shape}" if position in results else "is missing"
                return f"{noun} {position} {found}, and should have shape {expected.shape}."
            # Candidates often agree bit for bit, and that is much quicker to see.
            signature = position, str(results[position].dtype), checksum(results[position])
            if signature not in self._accepted:
                if difference := find_difference(to_host(results[position]), expected, self._tolerance):
                    return f"{noun} {position}: {difference}."
                self._accepted |= {signature}
        unchecked = {at: to_host(values) for at, values in results.items() if at not in (self._expected or ())}
        gap: str | None = self._harness.unwritten(unchecked)
        return gap

    def _sampler(self, session: Any, runnable: Runnable, options: TrialOptions) -> Sampler:
        last_heartbeat = time.monotonic()

        def before_each_run() -> None:
            nonlocal last_heartbeat
            self._runs += 1
            if time.monotonic() - last_heartbeat > _HEARTBEAT_SECS:
                self._watch(options.timeout_secs + _HEARTBEAT_SECS)
                last_heartbeat = time.monotonic()
            if runnable.reset:
                runnable.reset()

        sampler: Sampler = session.sampler(runnable.run, before_each_run, own_streams_only=not self._harness.is_foreign)
        return sampler

    def _time(self, runnable: Runnable, options: TrialOptions) -> tuple[Measurement, int]:
        self._watch(options.timeout_secs + _HEARTBEAT_SECS)
        with open_session(self._device, "event", _FLUSH_ELEMENT_BYTES) as session:
            sampler = self._sampler(session, runnable, options)
            session.was_asleep = options.is_asleep
            if options.is_asleep:
                warm_up(session, [sampler], Deadline(_WAKING_BUDGET_MS))
            self._runs = 0
            samples = self._sample(sampler, options)
        self._watch(None)
        self._check_bounds()
        measurement = summarise(sampler, samples, 1.0, Telemetry())
        if not measurement.median_ms:
            raise TrialFailed(TrialStatus.LAUNCH_ERROR, "It queued no work on the device. Is its grid empty?")
        return measurement, self._runs

    def _sample(self, sampler: Sampler, options: TrialOptions) -> list[Sample]:
        """Takes a candidate's samples, and stops early once it is clearly slower than the best so far."""

        def should_prune(samples: list[Sample]) -> bool:
            factor = _PRUNE_RATIOS.get(len(samples))
            return bool(options.leader_ms and factor and min(s.ms for s in samples) > factor * options.leader_ms)

        first = sampler.take()
        settling = Deadline(_CPU_SETTLING_TIMEOUT_MS)
        while self._may_lack_cores(first, options) and not settling.has_passed:
            first = sampler.take()
        # One short sample can be an interruption, so a second must agree.
        if should_prune([first]) and first.ms > _LONGER_THAN_A_STALL_MS:
            return [first]
        if should_prune([first]) and should_prune(pair := [first, sampler.take()]):
            return pair
        # Noise only adds time, so one quick run, even while warming up, keeps a candidate from being pruned.
        quickest = min([first, *(sampler.take() for _ in range(options.warmups))])
        samples = [sampler.take()]
        while len(samples) < options.samples and not should_prune([min(quickest, samples[0]), *samples[1:]]):
            samples.append(sampler.take())
        return samples

    def _may_lack_cores(self, sample: Sample, options: TrialOptions) -> bool:
        """Whether a slow sample may come from a CPU driver's threads sharing one core, as they can after a pause."""
        info = self._device.info
        ratio = sample.ms / options.leader_ms if options.leader_ms else 0
        return info.kind is DeviceKind.CPU and _PRUNE_RATIOS[2] < ratio < 1.5 * info.compute_units

    def _failure_for(self, error: Exception) -> TrialFailed:
        if isinstance(error, RanOnWrongDevice):
            raise error
        if isinstance(error, TrialFailed):
            return error
        is_lost = isinstance(error, DeviceError) and not isinstance(error, OutOfMemoryError)
        try:
            self._device.synchronize()  # another library reports a fault in its own way
        except DeviceError:
            is_lost = True
        return TrialFailed(TrialStatus.CRASHED if is_lost else TrialStatus.LAUNCH_ERROR, _describe(error))


def _compile_allowance(candidate: Any) -> float:
    """Seconds to add to the time limit of a first launch, in which some drivers compile again."""
    return (
        1.0 + 4 * sum(binary.compile_secs for binary in candidate.binaries) if isinstance(candidate, Compiled) else 1.0
    )


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, SpocError) else f"{type(error).__name__}: {error}"
