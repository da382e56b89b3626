"""Events, timers and `timed`. Bounds come from the host's clock, so a busy machine cannot fail them."""

import time

import numpy as np
import pytest
from hypothesis import given, strategies as st

import spoc

# Event clocks tick in about half a microsecond.
TICK_MS = 0.002


def test_timed_calls_once_and_returns_the_result(device):
    calls = []
    result, ms = spoc.timed(device, lambda: calls.append(1) or "result")
    assert (result, calls) == ("result", [1])
    assert ms >= 0


def test_timed_agrees_with_the_host_clock(device, delay):
    spoc.timed(device, lambda: None)
    (_, ms), host_ms = spoc.cpu_timed(lambda: spoc.timed(device, lambda: delay(100)))
    assert 30 < ms <= host_ms * 1.02


def test_timed_includes_gaps(device, delay):
    def with_a_gap():
        delay(0)
        device.synchronize()
        time.sleep(0.03)
        delay(0)

    assert spoc.timed(device, with_a_gap)[1] >= 29


def test_timed_leaves_out_earlier_work(device, delay):
    with spoc.create_timer(device) as whole:
        delay(150)
        ms = spoc.timed(device, lambda: delay(0))[1]
    assert ms < whole.elapsed_ms / 2


def test_timed_covers_every_stream_that_was_used(device, delay):
    known = device.create_stream()
    assert spoc.timed(device, lambda: delay(100, known))[1] > 30
    assert spoc.timed(device, lambda: delay(100, device.create_stream()))[1] > 30
    assert spoc.timed(device, lambda: spoc.timed(device, lambda: delay(100, known)))[1] > 30


def test_an_error_in_fn_reaches_the_caller_and_leaks_nothing(device, delay, monkeypatch):
    def fail():
        delay(0)
        raise KeyError("mine")

    spoc.timed(device, lambda: None)
    spare = device._part(spoc.timing.timers.SparePairs)
    before = len(spare.pairs)
    monkeypatch.setattr(spare, "_create", lambda: pytest.fail("an event pair was not given back"))
    for _ in range(before + 5):
        with pytest.raises(KeyError, match="mine"):
            spoc.timed(device, fail)
    assert len(spare.pairs) == before
    assert not spoc.memory.following.timings.open
    assert spoc.timed(device, lambda: 1)[0] == 1


@given(work=st.recursive(st.floats(0, 0.3), lambda inner: st.lists(inner, max_size=3), max_leaves=6))
def test_nested_timers_are_never_negative_and_add_up(device, delay, work):
    def run(node):
        with spoc.create_timer(device) as timer:
            children = [run(child) for child in node] if isinstance(node, list) else delay(node) or []
        return timer, children

    def check(timer, children):
        elapsed = spoc.timer_elapsed_ms(timer)
        assert 0 <= sum(check(*child) for child in children) <= elapsed + TICK_MS * len(children)
        spoc.timer_destroy(timer)
        return elapsed

    check(*run(work))


def test_a_timer_can_be_read_twice_and_started_again(device, delay):
    timer = spoc.create_timer(device)
    readings = []
    for ms in (100, 0):
        spoc.timer_start(timer)
        delay(ms)
        spoc.timer_stop(timer)
        readings.append(spoc.timer_elapsed_ms(timer))
        assert spoc.timer_elapsed_ms(timer) == readings[-1]
    assert readings[0] > max(30, readings[1])


def test_a_timer_can_stop_on_another_stream(device, delay):
    timer = spoc.create_timer(device)
    delay(20)
    spoc.timer_start(timer)
    spoc.timer_stop(timer, device.create_stream())
    assert spoc.timer_elapsed_ms(timer) >= 0


def test_misused_events_name_the_cause(device):
    event = spoc.create_event(device)
    with pytest.raises(spoc.EventNotRecordedError, match="never recorded"):
        spoc.synchronize_event(event)
    spoc.record_event(event)
    spoc.synchronize_event(event)
    spoc.destroy_event(event)
    spoc.destroy_event(event)
    for use in (spoc.record_event, spoc.synchronize_event):
        with pytest.raises(spoc.EventDestroyedError, match="destroyed"):
            use(event)


def test_misused_timers_name_the_cause(device):
    timer = spoc.create_timer(device)
    for use in (spoc.timer_stop, spoc.timer_elapsed_ms):
        with pytest.raises(spoc.EventNotRecordedError, match="never started"):
            use(timer)
    with timer:
        pass
    spoc.timer_start(timer)
    with pytest.raises(spoc.EventNotRecordedError, match="never stopped"):
        spoc.timer_elapsed_ms(timer)
    spoc.timer_destroy(timer)
    for use in (spoc.timer_start, spoc.timer_stop, spoc.timer_elapsed_ms):
        with pytest.raises(spoc.EventDestroyedError, match="destroyed"):
            use(timer)


def test_profiling_records_launches_and_copies_without_waiting(device, delay):
    done = device._context.create_event()
    delay(0)
    with spoc.with_profiling():
        buffer = spoc.to_device(device, np.arange(8, dtype=np.int32))
        delay(200)
        for _ in range(99):
            delay(0)
        done.record(device.default_stream._queue)
        assert not done.is_done()
        buffer.numpy()
    delay(0)
    counts = {stats.name: stats.invocations for stats in spoc.kernel_stats()}
    assert counts == {"slow_add": 100, "copy to device": 1, "copy to host": 1}
    assert spoc.get_kernel_stats("slow_add").max_time_ms > 60
    done.destroy()


def test_reading_statistics_waits_for_pending_launches(device, delay):
    spoc.with_profiling(lambda: delay(100))
    assert spoc.kernel_stats_table["slow_add"].total_time_ms > 30
