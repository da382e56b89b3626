"""How candidates and problems are shared out. Scripted crews bring about the orders of events that are rare."""

import contextlib
import threading
import time

import attrs
import pytest

import spoc
from spoc.bench.measurement import Measurement
from spoc.tuning.distributed import devices
from spoc.tuning.distributed.dispatcher import Dispatcher
from spoc.tuning.distributed.each_kind import tune_on_fleet, tune_on_team
from spoc.tuning.messages import Failure, Lost, Timed
from spoc.tuning.remote_device import RemoteDevice


def measured(n):
    ms = 1 + n / 1000
    return Measurement(
        device="", samples_ms=(ms,), median_ms=ms, interval_ms=(ms, ms), host_ms=0, method="", warnings=()
    )


class Crew:
    """Candidate N takes a little longer than N - 1. `script` is called before each step, and may raise or block."""

    lookahead, compiles_while_timing = 2, True

    def __init__(self, name, fleet):
        self.name, self._fleet, self._prepared = name, fleet, {}

    def _step(self, step, n=None):
        self._fleet.script(self.name, step, n)
        self._fleet.log.append((self.name, step, n))

    def get_ready(self):
        self._step("ready")

    def prepare(self, key, candidate, rules):
        self._prepared[key] = candidate["N"]

    def trial(self, key, rules):
        self._step("trial", self._prepared[key])
        return Timed(measured(self._prepared[key]), 1, None, frozenset())

    def final(self, keys, *_):
        self._step("final")
        return [measured(self._prepared[key]) for key in keys]

    stop_compiling = close = lambda self: None


class Fleet:
    def __init__(self, tuner):
        self.tuner, self.present, self.log, self.script = tuner, [], [], lambda *_: None

    def join(self, *names, kind="A", hardware=None):
        info = attrs.evolve(self.tuner.device.info, name=kind, kind="gpu")
        self.present = self.present + [
            devices.Member(
                name=name,
                device=RemoteDevice("opencl", info, kind),
                hardware_id=hardware or name,
                kind=kind,
                machine="",
                cores=frozenset(),
                open_crew=lambda order, neighbours, name=name: Crew(name, self),
            )
            for name in names
        ]

    def kill(self, name):
        self.present = [member for member in self.present if member.name != name]
        raise Lost

    def members(self):
        return self.present

    def left_out(self):
        return {}

    def ran(self, step, name=None):
        return [entry for entry in self.log if entry[1] == step and name in (None, entry[0])]

    def tune(self, count, expected=(), **config):
        self.tuner.config = attrs.evolve(self.tuner.config, **config)
        problem = counting(count, expected=expected)
        return tune_on_fleet(self.tuner, self, problem, None, None, strategy="exhaustive")[0].result


def counting(count, key=0, expected=()):
    return spoc.Problem(build=lambda params: None, params={"N": range(count)}, key=key, expected=expected)


@pytest.fixture
def fleet(one_device, new_tuner):
    return Fleet(new_tuner(one_device))


def meeting(parties):
    """Holds each crew's first trial until all of them have one."""
    barrier, met = threading.Barrier(parties, timeout=30), set()
    return lambda name, step, n: step == "trial" and name not in met and (met.add(name), barrier.wait())


def test_a_slow_trial_holds_up_no_other_device_and_finalists_meet_on_one(fleet):
    most_are_done = threading.Event()

    def script(name, step, n):
        if n == 0:
            assert most_are_done.wait(30)
        if n == 29:
            most_are_done.set()

    fleet.script = script
    fleet.join("a", "b", "c")
    result = fleet.tune(30)
    assert sorted(n for _, _, n in fleet.ran("trial")) == list(range(30))
    assert [trial.params["N"] for trial in result.trials].index(0) > 20
    assert (result.best.params, len(fleet.ran("final")), result.left_out) == ({"N": 0}, 1, {})


def test_max_trials_counts_all_devices_together(fleet):
    fleet.join("a", "b", "c")
    assert len(fleet.tune(30, max_trials=7).trials) == len(fleet.ran("trial")) == 7


def test_scarce_trials_are_not_spent_before_any_result_is_in(fleet):
    names, meet = [f"w{number}" for number in range(16)], meeting(16)

    def script(name, step, n):
        if step == "ready" and name != "w0":
            time.sleep(0.2)  # w0 could take two meanwhile
        meet(name, step, n)

    fleet.script = script
    fleet.join(*names)
    fleet.tune(100, max_trials=100)
    assert sorted(fleet.ran("trial", name)[0][2] for name in names) == list(range(16))


def test_a_lost_trial_is_repeated_even_past_the_budget_on_a_worker_that_comes_later(fleet):
    def script(name, step, n):
        if (name, step) == ("a", "trial"):
            threading.Timer(0.2, fleet.join, ["b"]).start()
            fleet.kill("a")

    fleet.script = script
    fleet.join("a")
    result = fleet.tune(5, max_tuning_time_secs=0)
    assert (result.trials[0].params, result.trials[0].status, list(result.workers)) == ({"N": 0}, "ok", ["b"])


def test_finals_that_are_lost_start_over_on_another_device(fleet):
    fleet.script = lambda name, step, n: step == "final" and len(fleet.present) == 2 and fleet.kill(name)
    fleet.join("a", "b")
    assert {trial.status for trial in fleet.tune(4).trials} == {"ok"}
    assert [name for name, _, _ in fleet.ran("final")] == [member.name for member in fleet.present]


def test_a_candidate_that_takes_down_three_workers_is_not_given_to_a_fourth(fleet):
    fleet.script = lambda name, step, n: n == 2 and fleet.kill(name)
    fleet.join(*"abcde")
    failed = [trial for trial in fleet.tune(6).trials if trial.status != "ok"]
    assert ([(trial.params["N"], trial.status) for trial in failed], len(fleet.present)) == ([(2, "crashed")], 2)


def test_when_every_worker_is_lost_the_error_says_so_and_a_rerun_resumes(fleet, monkeypatch):
    monkeypatch.setattr(devices, "PATIENCE_SECS", 0.1)
    fleet.script = lambda name, step, n: name == "a" and len(fleet.ran("trial")) == 3 and fleet.kill(name)
    fleet.join("a")
    with pytest.raises(spoc.UnavailableError, match=r"Every worker with A .* was lost"):
        fleet.tune(5)
    fleet.join("b")
    assert (fleet.tune(5).workers, len(fleet.ran("trial"))) == ({"b": 2}, 5)


def test_a_device_that_cannot_hold_the_problem_is_left_out_and_blames_no_candidate(fleet):
    meet = meeting(2)

    def script(name, step, n):
        meet(name, step, n)
        if (name, step) == ("b", "trial"):
            raise spoc.TuningError("It is out of memory.")

    fleet.script = script
    fleet.join("a", "b")
    with pytest.warns(spoc.SpocWarning, match="b was left out. It is out of memory"):
        assert fleet.tune(8).workers == {"a": 8}


def test_a_kind_on_which_nothing_works_is_named_and_the_others_win(fleet):
    def script(name, step, n):
        if (name, step) == ("a", "trial"):
            raise Failure(spoc.tuning.TrialStatus.COMPILE_ERROR, "no such type")

    fleet.script = script
    fleet.join("a", kind="A")
    fleet.join("b", kind="B")
    with pytest.warns(spoc.SpocWarning, match=r"(?s)A \(opencl\) was left out.*no such type"):
        result = fleet.tune(3)
    assert (list(result.by_device), result.workers) == (["B (opencl)"], {"b": 3})


def test_with_no_reference_every_device_compares_with_the_same_candidate(fleet):
    both_have_run = threading.Event()

    def script(name, step, n):
        if n == 0:
            raise Failure(spoc.tuning.TrialStatus.CRASHED, "")
        if n and n > 1 and fleet.ran("trial", "a") and fleet.ran("trial", "b"):
            both_have_run.set()
        assert n != 5 or both_have_run.wait(30)

    fleet.script = script
    fleet.join("a", "b")
    assert len(fleet.tune(12, expected=None).trials) == 12
    assert [fleet.ran("trial", name)[0][2] for name in "ab"] == [1, 1]


def teams_of(fleet, tasks):
    def tune(task, team):
        return tune_on_team(fleet.tuner, counting(3, task), team, None)

    with contextlib.closing(Dispatcher(fleet, fleet.tuner.config, tasks, tune).outcomes()) as outcomes:
        return [(outcome.label[0], outcome.task, outcome.result.workers) for outcome in outcomes]


def test_each_device_takes_a_problem_of_its_own(fleet):
    fleet.script = meeting(3)
    fleet.join("a", "b", "c")
    ended = teams_of(fleet, range(7))
    assert sorted(task for _, task, _ in ended) == list(range(7))
    assert (len(fleet.ran("trial")), {name for _, task, names in ended if task < 3 for name in names}) == (21, {*"abc"})


def test_two_backends_on_one_piece_of_hardware_take_turns(fleet):
    fleet.join("a", kind="A", hardware="the same")
    fleet.join("b", kind="B", hardware="the same")
    assert [label for label, _, _ in teams_of(fleet, range(2))] == [*"AABB"]
    assert [name for name, _, _ in fleet.log] == sorted(name for name, _, _ in fleet.log)
