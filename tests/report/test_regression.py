"""`spoc compare`, and the pytest fixtures that feed it."""

import itertools
import json

import attrs
import numpy as np
import pytest

import spoc
from spoc import report
from spoc.report.mann_whitney import chance_of_lead
from spoc.report.results import of_measurements
from tests.support import made_up_results as made_up

TESTS = """
import pytest, spoc

def test_everywhere(spoc_device):
    assert spoc.zeros(spoc_device, 2).tolist() == [0, 0]

@pytest.mark.parametrize("size", [64])
def test_copy(spoc_device, spoc_bench, size):
    x, y = spoc.zeros(spoc_device, size), spoc.zeros(spoc_device, size)
    for name in (None, "again"):
        assert spoc_bench(lambda: y.copy_from(x), name=name, cache="warm", budget_ms=0.01).median_ms > 0
    with pytest.raises(spoc.ArgumentError, match="its own name"):
        spoc_bench(print)

def test_wrong(spoc_bench):
    spoc_bench(lambda: None, cache="warm", budget_ms=0.01)
    assert False
"""


def noisy(ms, count=40, noise=0.01, seed=0):
    return ms * np.random.default_rng(seed).lognormal(0, noise, count)


@pytest.fixture
def compare(spoc_main, tmp_path):
    def run(old, new, *options):
        report.save(old, tmp_path / "old.json"), report.save(new, tmp_path / "new.json")
        return spoc_main("compare", "old.json", "new.json", *options)

    return run


@pytest.mark.parametrize(
    ("old", "new", "options", "verdict"),
    [
        (noisy(1), noisy(1.2, seed=1), [], "slower"),
        (noisy(1, 5), noisy(1.2, 5, seed=1), [], "slower"),
        (noisy(1, 500), noisy(1.03, 500, seed=1), [], "same"),
        (noisy(1, 500), noisy(1.03, 500, seed=1), ["--threshold", "2%"], "slower"),
        (noisy(1), noisy(1.2, seed=1), ["--threshold", "0.3"], "same"),
        (noisy(1, 12, noise=0.5), noisy(1.2, 12, noise=0.5), [], "within noise"),
        (noisy(1), [*noisy(1, seed=1), 100], [], "same"),
        (noisy(1, 3), noisy(2, 3), [], "too few samples"),
        (noisy(1), noisy(0.5), [], "faster"),
        ([1.0] * 90, [1.0] * 90, ["--threshold", "0"], "same"),
    ],
)
def test_only_a_significant_slowdown_over_the_threshold_fails(old, new, options, verdict, compare):
    code, output, errors = compare(made_up.benchmark({"k": old}), made_up.benchmark({"k": new}), "--json", *options)
    assert (code, json.loads(output)["changes"][0]["verdict"]) == (verdict == "slower", verdict)
    assert ("Warning" in errors) == (verdict == "too few samples")


def test_the_rank_test_agrees_with_counting_and_keeps_its_false_alarms_down():
    def wins(first, second):
        return sum(a > b for a in first for b in second)

    values, chosen = range(11), (2, 5, 8, 9)
    splits = [(some, sorted(set(values) - set(some))) for some in itertools.combinations(values, 4)]
    others = sorted(set(values) - set(chosen))
    assert chance_of_lead(chosen, others) == np.mean([wins(*split) >= wins(chosen, others) for split in splits])
    rounded = np.random.default_rng(0).lognormal(0, 0.3, (3000, 2, 60)).round(1)
    assert 0.004 < np.mean([chance_of_lead(*pair) <= 0.01 for pair in rounded]) < 0.016


def test_the_table_shows_what_was_added_and_removed_with_slowdowns_first(compare):
    old = made_up.benchmark({"steady": noisy(1), "[bold]": noisy(1), "gone": noisy(1)})
    code, output, _ = compare(old, made_up.benchmark({"fresh": noisy(1), "steady": noisy(1), "[bold]": noisy(2)}))
    lines = output.splitlines()
    assert (code, lines[1].split()[4:]) == (1, ["+100.0%", "<0.001", "SLOWER", "made-up:0", "[bold]"])
    assert [line.split()[-3::2] for line in lines[2:5]] == [["same", "steady"], ["removed", "gone"], ["added", "fresh"]]
    assert lines[-1] == "1 of 2 became significantly slower by more than 5%."


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"name": "Another", "id": "other:1"}, "devices differ"),
        ({"driver": "2"}, "drivers of"),
        ({"id": "made-up:1"}, ""),
    ],
)
def test_other_devices_are_compared_with_a_warning(change, warning, compare):
    new = made_up.benchmark({"k": noisy(1)}, attrs.evolve(made_up.GPU, **change))
    code, output, errors = compare(made_up.benchmark({"k": noisy(1)}), new)
    assert (code, "None of 1" in output, bool(errors), warning in errors) == (0, True, bool(warning), True)


def test_devices_that_swapped_ids_still_match_and_one_can_be_chosen(compare):
    def run(*speeds):
        devices = [attrs.evolve(made_up.GPU, id=f"made-up:{at}", name=name) for at, (name, _) in enumerate(speeds)]
        named = [("k", made_up.measurement(noisy(ms), d.id)) for d, (_, ms) in zip(devices, speeds, strict=True)]
        return of_measurements("Both", named, devices)

    old = run(("quick", 1), ("slow", 9))
    assert compare(old, run(("slow", 9), ("quick", 1)))[::2] == (0, "")
    new = run(("quick", 1), ("slow", 18))
    assert [compare(old, new, "--device", name)[0] for name in ("made-up:0", "made-up:1", "made-up", "cuda")] == [
        0,
        1,
        1,
        2,
    ]


@pytest.mark.parametrize("threshold", ["5", "1", "-1%", "nan", "much", "2,5%"])
def test_a_doubtful_threshold_is_refused(threshold, compare):
    code, _, errors = compare(made_up.profile(), made_up.profile(), f"--threshold={threshold}")
    assert (code, "threshold" in errors) == (2, True)


def test_only_like_is_compared_with_like(compare):
    assert "like with like" in compare(made_up.profile(), made_up.tuning())[2]
    assert "no name in common" in compare(made_up.profile("a"), made_up.profile("b"))[2]


def test_the_fixtures_run_on_every_device_and_save_what_passed(python, tmp_path):
    (tmp_path / "test_mine.py").write_text(TESTS)
    pytest_command, alone = ["-m", "pytest", "-p", "spoc.pytest_plugin"], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    devices = [device.id for device in spoc.list_devices()]
    output = python(*pytest_command, "--spoc-save", "out/r.json", env=alone, check=False).stdout
    assert f"{len(devices)} failed, {2 * len(devices)} passed" in output
    saved = report.load(tmp_path / "out" / "r.json")
    names = ["test_mine.py::test_copy[64]", "test_mine.py::test_copy[64] again"]
    assert [(name, m.device) for name, m in saved.measurements] == list(itertools.product(names, sorted(devices)))
    assert {len(m.samples_ms) for _, m in saved.measurements} == {10}
    assert all(name in output for name in names)

    python(*pytest_command, "-k", "copy", "--spoc-device", devices[-1], env=alone)
    assert {m.device for _, m in report.load(tmp_path / "spoc-bench.json").measurements} == {devices[-1]}


def test_the_plugin_loads_nothing_until_it_is_used(python):
    python(code="import sys, spoc.pytest_plugin; assert not {'numpy', 'pyopencl', 'spoc_cuda'} & set(sys.modules)")
