import math
import re
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given, strategies as st

import spoc
from spoc import profiling


def test_profiling_is_off_at_first(python):
    python(code="import spoc; assert spoc.enabled is spoc.profiling.enabled is spoc.is_enabled() is False")


def test_enabled_reads_the_present_state():
    spoc.enable()
    assert profiling.enabled is spoc.enabled is True
    spoc.disable()
    assert profiling.enabled is spoc.enabled is False


@pytest.mark.parametrize("before", [False, True])
def test_with_profiling_restores_the_earlier_state(before):
    (spoc.enable if before else spoc.disable)()
    assert spoc.with_profiling(spoc.is_enabled) is True
    with pytest.raises(ZeroDivisionError):
        spoc.with_profiling(lambda: 1 / 0)
    assert spoc.is_enabled() is before
    with spoc.with_profiling():
        spoc.with_profiling(spoc.disable)
        assert spoc.is_enabled()
    assert spoc.is_enabled() is before


def test_scopes_that_overlap_as_threads_do_end_in_the_first_state():
    first, second = spoc.with_profiling(), spoc.with_profiling()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert spoc.is_enabled()
    second.__exit__(None, None, None)
    assert not spoc.is_enabled()


@given(st.lists(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1e6)), max_size=60), min_size=2, max_size=6))
def test_totals_under_threads_equal_a_plain_models(work):
    spoc.reset_stats()
    start = threading.Barrier(len(work))

    def record(calls):
        start.wait()
        for call in calls:
            spoc.record_kernel_invocation(*call)
            dict(spoc.kernel_stats_table)

    threads = [threading.Thread(target=record, args=(calls,)) for calls in work]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    model = {}
    for name, ms in (call for calls in work for call in calls):
        model.setdefault(name, []).append(ms)
    assert set(spoc.kernel_stats_table) == set(model)
    for name, times in model.items():
        stats = spoc.get_kernel_stats(name)
        assert (stats.invocations, stats.min_time_ms, stats.max_time_ms) == (len(times), min(times), max(times))
        assert (stats.total_time_ms, spoc.avg_time_ms(stats)) == pytest.approx((sum(times), np.mean(times)))
        assert stats.std_time_ms == pytest.approx(np.std(times), abs=1e-6)


def test_the_table_is_live_and_read_only():
    table = spoc.kernel_stats_table
    assert spoc.get_kernel_stats("k") is None
    spoc.record_kernel_invocation("k", 2)
    assert table["k"] == spoc.KernelStats("k", 1, 2.0, 2.0, 2.0, 0.0)
    with pytest.raises(TypeError):
        table["other"] = table["k"]
    spoc.reset_stats()
    assert (len(table), spoc.kernel_stats(), spoc.avg_time_ms(spoc.KernelStats("unused"))) == (0, [], 0.0)


@pytest.mark.parametrize("call", [("k", -1), ("k", math.nan), ("k", math.inf), ("k", "1"), (None, 1)])
def test_an_impossible_invocation_is_refused(call):
    with pytest.raises(spoc.SpocError, match="must be"):
        spoc.record_kernel_invocation(*call)
    assert spoc.kernel_stats() == []


def test_print_stats_puts_the_largest_total_first_and_keeps_names_as_text(capsys):
    spoc.print_stats()
    assert "No kernel statistics" in capsys.readouterr().out
    for name, ms in [("small", 1), ("\x1b[31m[bold]" + "x" * 200, 2), ("often", 1.5), ("often", 1.5)]:
        spoc.record_kernel_invocation(name, ms)
    spoc.print_stats()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:4] for row in rows] == [
        ["often", "2", "3.000", "1.500"],
        ["\\x1b[31m[bold]" + "x" * 200, "1", "2.000", "2.000"],
        ["small", "1", "1.000", "1.000"],
    ]


def test_time_and_cpu_time_print_and_return_the_result(one_device, capsys):
    assert (spoc.time("gpu", one_device, lambda: 1), spoc.cpu_time("host", lambda: 2)) == (1, 2)
    assert re.fullmatch(r"\[gpu] \d+\.\d{3} ms\n\[host] \d+\.\d{3} ms \(CPU\)\n", capsys.readouterr().out)
    assert spoc.cpu_timed(lambda: time.sleep(0.02))[1] >= 20


def test_timing_a_result_in_place_of_a_function_says_so(one_device):
    with pytest.raises(spoc.ArgumentTypeError, match="lambda"):
        spoc.timed(one_device, None)
    with pytest.raises(spoc.ArgumentTypeError, match="get_device"):
        spoc.timed("opencl", print)
