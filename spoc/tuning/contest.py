"""One tuning run: trials until the budget is spent, then the best few once more, interleaved."""

import concurrent.futures
import math
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import attrs

from spoc.bench.comparing import is_slower
from spoc.bench.measurement import Measurement
from spoc.bench.rig import ASLEEP_AFTER_SECS
from spoc.errors import SpocError, SpocWarning, TuningError
from spoc.tuning.config import TuningConfig
from spoc.tuning.crews import Crew
from spoc.tuning.keys import launch_digest
from spoc.tuning.problem import Problem
from spoc.tuning.records import Params, Progress, Trial, TrialStatus, format_params, params_key
from spoc.tuning.runner import CONTENDER_WITHIN, Failure, Rules
from spoc.tuning.searching import Proposals

_FINALISTS = 5
# Equal code at another address differs by about this much.
_LEAST_LEAD = 0.02
_FINAL_SHARE_OF_BUDGET = 0.1
_FINAL_SECS = (0.25, 1.0)
_FINAL_ROUNDS = 11
FIRST_TIMEOUT_SECS, _LEAST_TIMEOUT_SECS, _TIMEOUT_FACTOR = 60.0, 2.0, 50
_LONGEST_MESSAGE = 4000
# Past the budget, the search goes on for this many trials if none has worked yet.
_DESPERATE_TRIALS = 20


def _score(trial: Trial) -> float:
    return math.inf if trial.score is None else trial.score


class Contest:
    def __init__(
        self,
        problem: Problem,
        config: TuningConfig,
        crew: Crew,
        earlier: Sequence[Trial],
        keep: Callable[[Trial], None],
        report: Callable[[Progress], None],
    ) -> None:
        self._problem, self._config, self._crew, self._keep, self._report = (
            problem,
            config,
            crew,
            keep,
            report,
        )
        self.trials = {params_key(trial.params): trial for trial in earlier}
        self.new_trials = 0
        self._prepared: dict[str, Future[Any]] = {}
        self._started, self._last_timed = math.inf, -math.inf
        self._accepted: frozenset[object] = frozenset()

    @property
    def _leader(self) -> Trial | None:
        return min((trial for trial in self.trials.values() if trial.score is not None), key=_score, default=None)

    @property
    def _final_secs(self) -> float:
        return min(max(_FINAL_SHARE_OF_BUDGET * self._config.max_tuning_time_secs, _FINAL_SECS[0]), _FINAL_SECS[1])

    def _secs_left(self) -> float:
        budget = self._config.max_tuning_time_secs
        return budget - min(self._final_secs, budget / 2) - max(time.monotonic() - self._started, 0)

    def search(self, proposals: Proposals, most_trials: float) -> None:
        crew = self._crew
        for trial in self.trials.values():
            proposals.observe(trial.params, trial.score)
        waiting: deque[dict[str, Any]] = deque()

        def top_up() -> None:
            # Trials end in the order proposed, so that a seed repeats a search however compiling goes.
            while len(waiting) < crew.lookahead and self.new_trials + len(waiting) < most_trials:
                if (params := proposals.next()) is None:
                    return
                waiting.append(params)
                self._prepare(params)

        top_up()
        crew.get_ready()
        self._recover_reference()
        while waiting:
            needed = list(waiting) if not crew.compiles_while_timing else [waiting[0]]
            if not self._wait_for(needed):
                break
            self._started = min(self._started, time.monotonic())
            trial = self._try(waiting.popleft())
            self.trials[params_key(trial.params)] = trial
            self.new_trials += 1
            self._keep(trial)
            proposals.observe(trial.params, trial.score)
            self._tell("searching", trial, most_trials)
            if self._secs_left() <= 0 and (self._leader or self.new_trials >= _DESPERATE_TRIALS):
                break
            if crew.compiles_while_timing or not waiting:
                top_up()
        if waiting:
            crew.stop_compiling()
            for params in waiting:
                del self._prepared[params_key(params)]

    def _prepare(self, params: Params) -> Future[Any]:
        key = params_key(params)
        if key not in self._prepared:
            try:
                self._prepared[key] = self._crew.prepare(
                    self._problem._target.candidate(self._crew.device, params), self._rules()
                )
            except SpocError as error:
                self._prepared[key] = Future()
                self._prepared[key].set_exception(Failure(TrialStatus.LAUNCH_ERROR, str(error)))
        return self._prepared[key]

    def _wait_for(self, candidates: list[dict[str, Any]]) -> bool:
        """False if the budget ran out first."""
        limit = max(self._secs_left(), 0) if self._leader and self.new_trials else math.inf
        futures = [self._prepare(params) for params in candidates]
        return not concurrent.futures.wait(futures, None if math.isinf(limit) else limit).not_done

    def _recover_reference(self) -> None:
        """With no reference, a resumed run must compare with the same candidate as before."""
        first = next((trial for trial in self.trials.values() if trial.status is TrialStatus.OK), None)
        if first and not self._problem._target.is_verified:
            concurrent.futures.wait([self._prepare(first.params), *self._prepared.values()])
            self._try(first.params)

    def _rules(self) -> Rules:
        config, leader = self._config, self._leader
        timeout = FIRST_TIMEOUT_SECS
        if leader and leader.time_ms:
            timeout = max(_TIMEOUT_FACTOR * leader.time_ms / 1000, _LEAST_TIMEOUT_SECS)
        return Rules(
            warmups=config.warmup_iterations,
            samples=config.benchmark_iterations,
            accepted=self._accepted,
            is_asleep=time.monotonic() - self._last_timed > ASLEEP_AFTER_SECS,
            timeout_secs=config.trial_timeout_secs or timeout,
            # Under an objective of the user's, a slow candidate can win.
            leader_ms=leader.time_ms if leader and self._problem._objective is None else None,
        )

    def _try(self, params: dict[str, Any]) -> Trial:
        try:
            timed = self._crew.trial(self._prepare(params).result(), self._rules())
        except Failure as failure:
            return Trial(params, failure.status, message=failure.message[:_LONGEST_MESSAGE])
        self._accepted, self._last_timed = timed.accepted, time.monotonic()
        return self._measured(Trial(params, TrialStatus.OK, runs=timed.runs), timed.measurement)

    def _measured(self, trial: Trial, measurement: Measurement) -> Trial:
        score = self._problem._score(measurement, trial.params)
        return attrs.evolve(trial, time_ms=measurement.median_ms, samples_ms=measurement.samples_ms, score=score)

    def _tell(self, stage: str, latest: Trial | None, most_trials: float) -> None:
        budget = self._config.max_tuning_time_secs
        by_time = max(time.monotonic() - self._started, 0) / budget if budget else 1.0
        self._report(
            Progress(
                stage=stage,
                fraction=min(max(by_time, self.new_trials / max(most_trials, 1)), 1.0),
                trials=len(self.trials),
                failures=sum(trial.status is not TrialStatus.OK for trial in self.trials.values()),
                latest=latest,
                best=self._leader,
            )
        )

    def final(self) -> list[dict[str, Any]]:
        """The finalists as the store keeps them, the best first. Their trials get the new times."""
        leader = self._leader
        if leader is None:
            raise TuningError(explain_failures(self._problem._target.name, list(self.trials.values())))
        self._warn_of_disagreement()
        ranked = sorted((trial for trial in self.trials.values() if trial.score is not None), key=_score)
        margin = (CONTENDER_WITHIN - 1) * abs(_score(leader))
        close = [
            trial for trial in ranked[:_FINALISTS] if self._at_best(trial) - _score(leader) < margin or trial is leader
        ]
        finalists = close + [trial for trial in ranked if trial.params == self._problem.default and trial not in close]
        was_raced = len(finalists) > 1
        if was_raced:
            self._tell("finals", None, 0)
            try:
                finalists = self._race(finalists)
            except Failure:
                return self._without_the_unreliable(finalists)
        return self._ranking(finalists, was_raced)

    def _at_best(self, trial: Trial) -> float:
        """A spell of noise in its trial should not keep a candidate out of the finals."""
        return min(trial.samples_ms, default=_score(trial)) if self._problem._objective is None else _score(trial)

    def _race(self, finalists: list[Trial]) -> list[Trial]:
        prepared = [future.result() for future in [self._prepare(trial.params) for trial in finalists]]
        round_ms = sum(trial.time_ms or 0 for trial in finalists)
        budget_ms = self._final_secs * 1000
        rounds = min(max(int(2 * budget_ms / round_ms), 1), _FINAL_ROUNDS)
        rules = self._rules()
        rules = attrs.evolve(rules, timeout_secs=rules.timeout_secs + round_ms / 500)
        measurements = self._crew.final(prepared, rules, budget_ms, rounds)
        raced = sorted((self._measured(*pair) for pair in zip(finalists, measurements, strict=True)), key=_score)
        self.trials.update((params_key(trial.params), trial) for trial in raced)
        return raced

    def _without_the_unreliable(self, finalists: list[Trial]) -> list[dict[str, Any]]:
        """One of them fails only now and then. Each is tried alone again, in the hope of seeing which."""
        again = [self._try(trial.params) for trial in finalists]
        self.trials.update((params_key(trial.params), trial) for trial in again)
        if any(trial.score is None for trial in again):
            return self.final()
        warnings.warn(
            "A finalist failed once, and not when tried again. Check the kernel for races.",
            SpocWarning,
            stacklevel=2,
        )
        return self._ranking(sorted(again, key=_score), was_raced=False)

    def _ranking(self, finalists: list[Trial], was_raced: bool) -> list[dict[str, Any]]:
        def ties(trial: Trial, other: Trial) -> bool:
            if not was_raced or trial is other:
                return False
            if self._problem._objective is not None:
                return math.isclose(_score(trial), _score(other), rel_tol=0.01)
            pair = trial.samples_ms, other.samples_ms
            if len(pair[0]) < _FINAL_ROUNDS:  # slow kernels get too few rounds for a test
                return not any(min(first) > (1 + _LEAST_LEAD) * max(second) for first, second in (pair, pair[::-1]))
            return not any(is_slower(first, second, _LEAST_LEAD) for first, second in (pair, pair[::-1]))

        return [
            {
                "params": trial.params,
                "score": trial.score,
                "launch": launch_digest(self._problem, trial.params),
                "ties": [position for position, other in enumerate(finalists) if ties(trial, other)],
            }
            for trial in finalists
        ]

    def _warn_of_disagreement(self) -> None:
        wrong = [trial for trial in self.trials.values() if trial.status is TrialStatus.WRONG_RESULT]
        if wrong and not self._problem._target.is_verified:
            warnings.warn(
                f"{len(wrong)} candidates of {self._problem._target.name}, such as {format_params(wrong[0].params)}, "
                "disagree with the first that ran, which may be the one that is wrong. Pass expected= to find out.",
                SpocWarning,
                stacklevel=2,
            )


def explain_failures(name: str, trials: list[Trial]) -> str:
    lines = [f"No candidate for {name} works. Of {len(trials)} tried:"]
    for status, count in Counter(trial.status for trial in trials).most_common():
        example = next(trial for trial in trials if trial.status is status)
        detail = "\n".join(f"    {line}" for line in example.message.splitlines()[:12])
        lines.append(
            f"  {count} ended in {status}, such as {format_params(example.params) or 'the only one'}:\n{detail}"
        )
    return "\n".join(lines)
