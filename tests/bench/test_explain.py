"""`explain` on any device."""

import json
import sys
import weakref

import attrs
import pytest

import spoc
from spoc.bench import explain

pytestmark = [pytest.mark.untimed, pytest.mark.usefixtures("counters_alone")]

COUNT = "__kernel void count(__global int* x) { if (!get_global_id(0)) x[0]++; }"
JOB = f"""
import sys, numpy as np, spoc
kernel = spoc.compile_kernel(spoc.get_device(), {COUNT!r}, "count")
def inputs(rng):
    return [np.zeros(4, np.int32)]
def launch(x):
    kernel(x, grid=int(sys.argv[-1]) if len(sys.argv) > 1 else 3, block=2)
if __name__ == "__main__":
    launch(spoc.zeros(spoc.get_device(), 4, "int32"))
    print("ran")
    sys.exit(0)
"""


@pytest.fixture
def count(one_device):
    kernel, x = spoc.compile_kernel(one_device, COUNT, "count"), spoc.zeros(one_device, 1, "int32")
    return lambda grid=1: kernel(x, grid=grid, block=32)


def test_each_kind_of_launch_has_its_time_and_sizes_and_the_set_up_is_left_out(device, delay):
    kernel, x = spoc.compile_kernel(device, COUNT, "count"), spoc.zeros(device, 1, "int32")

    def fn():
        delay(2), kernel(x, grid=1, block=32), kernel(x, grid=1, block=32)

    found = explain(device, fn, lambda: kernel(x, grid=7, block=1), "warm")
    slow, *counts = found.kernels
    assert (slow.name, slow.calls, slow.time_ms > counts[0].time_ms > 0) == ("slow_add", 1, True)
    assert {(k.name, k.grid, k.block) for k in counts} == {("count", (1, 1, 1), (32, 1, 1))}
    assert sum(k.calls for k in counts) == 2
    words = "so short" if counts[0].bound else "too few blocks"
    assert (words in counts[0].findings[0]) if device.info.compute_units > 1 else not counts[0].findings
    if device.backend != "cuda":
        assert (slow.bound, slow.dram_bytes) == (None, None)
        assert "counters" in found.notes[-1]
        assert "cuda" in found.notes[-1].lower()


def test_the_first_call_is_warm_up_and_a_function_that_changes_is_told_so(one_device, count):
    grids = iter([9, *[1, 2] * 50])
    found = explain(one_device, lambda: (count(5), count(next(grids))), cache="warm")
    assert {kernel.grid[0] for kernel in found.kernels} in ({5, 1}, {5, 2})
    assert "different kernels from call to call" in found.notes[0]


def test_no_kernel_is_said_plainly(one_device):
    x = spoc.zeros(one_device, 1000)
    found = explain(one_device, x.numpy, cache="warm")
    assert (found.kernels, "launched no kernel" in str(found), "Copies" in str(found)) == ((), True, True)
    assert "launched no kernel" in found._repr_html_()


def test_an_error_in_the_function_passes_through_and_leaves_nothing_on(one_device, count):
    calls = iter(range(2))
    with pytest.raises(StopIteration):
        explain(one_device, lambda: (count(), next(calls)), cache="warm")
    assert explain(one_device, count, cache="warm").kernels[0].calls == 1


@pytest.mark.parametrize("wrong", [{"device": "cuda"}, {"fn": 3}, {"setup": 3}, {"cache": "hot"}])
def test_a_wrong_argument_is_refused(one_device, wrong):
    with pytest.raises(spoc.SpocError, match=f"(?i){next(iter(wrong))}"):
        explain(**{"device": one_device, "fn": pytest.fail} | wrong)


@pytest.mark.parametrize(("words", "grid"), [(["job.py:launch"], 3), (["job.py", 5], 5), (["with_fn.py"], 3)])
def test_the_command_takes_a_function_or_a_script(spoc_main, monkeypatch, tmp_path, words, grid):
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "with_fn.py").write_text(f"{JOB}fn = launch")
    code, printed, errors = spoc_main("explain", "--cache", "warm", "--json", "-o", "e.json", *words)
    (kernel,) = json.loads(printed)["kernels"]
    assert (code, kernel["name"], kernel["grid"], errors.count("ran\n")) == (0, "count", [grid, 1, 1], grid == 5)
    assert kernel.keys() == attrs.fields_dict(spoc.bench.KernelExplanation).keys()
    assert spoc_main("compare", "e.json", "e.json")[0] == 0


def test_each_run_of_a_script_starts_as_the_first_did(spoc_main, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.path", sys.path.copy())
    monkeypatch.setattr("sys.arrays", weakref.WeakSet(), raising=False)
    start = "import os, sys; os.chdir('..'); assert sys.argv.pop() == '5' and not sys.arrays; print(1, file=sys.stderr)"
    (tmp_path / "job.py").write_text(f"{start}\nheld = type('Array', (), {{}})(); sys.arrays.add(held){JOB}")
    code, _, errors = spoc_main("explain", "--cache", "warm", "-o", "e.json", "job.py", 5)
    assert (code, errors.splitlines().count("1"), (tmp_path / "e.json").exists()) == (0, 1, True), errors


def test_the_command_takes_an_operation(spoc_main):
    code, printed, _ = spoc_main("explain", "transpose", 64, 48, "--cache", "warm")
    assert (code, "Launch" in printed) == (0, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "no file"),
        (["job.py:absent"], "no function absent"),
        (["job.py:needs"], "inputs"),
        (["job.py", "--dtype", "float16"], "for operations"),
        (["once.py"], "FileExistsError when it was run again"),
        (["matmul", "x"], "whole numbers"),
        (["."], "not a file|folder|directory"),
    ],
)
def test_the_command_says_what_is_wrong(spoc_main, monkeypatch, tmp_path, words, message):
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "job.py").write_text("def needs(x): pass")
    (tmp_path / "once.py").write_text("import os; os.mkdir('made')")
    code, _, errors = spoc_main("explain", *words)
    assert code == 1
    assert any(part in errors for part in message.split("|")), errors
