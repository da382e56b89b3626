"""Profiles that are recorded in this process, and their traces."""

import threading
import time
import tracemalloc

import numpy as np
import pytest

import spoc
from spoc.profiling import collector
from spoc.profiling.batch import Batch, Label, Track, columns
from spoc.testing.delay import slow_add_kernel
from tests.support.traces import SLACK_US, Trace


def rows_of(recording):
    return {row.name: row for row in recording.profile.rows}


def trace_of(profile, folder, name="trace.json"):
    spoc.report.write_trace(profile, folder / name)
    return Trace(folder / name)


@pytest.mark.parametrize("cupti", [True, False])
def test_the_trace_has_tracks_arrows_and_the_tables_totals(device, delay, tmp_path, cupti):
    streams, x = [device.create_stream() for _ in range(2)], spoc.empty(device, 4096, "int32")

    def work(stream):
        with spoc.span("work"):
            for _ in range(150):
                delay(0.02, stream)

    helper = threading.Thread(target=work, args=(streams[1],), name="helper")
    with spoc.record_profile(cupti=cupti) as recording, spoc.span("all"):
        helper.start(), work(streams[0]), helper.join()
        x.copy_from(np.arange(4096, dtype=np.int32)), x.numpy()
        spoc.record_kernel_invocation("mine", 1.5), spoc.record_kernel_invocation("mine", 2.5)

    rows, trace = rows_of(recording), trace_of(recording.profile, tmp_path, "trace.json.gz")
    assert {name: (row.kind, row.calls) for name, row in rows.items()} == {
        "slow_add": ("kernel", 300),
        "copy to device": ("copy", 1),
        "copy to host": ("copy", 1),
        "mine": ("recorded", 2),
        "work": ("span", 2),
        "all": ("span", 1),
    }
    trace.assert_matches(rows.values())
    assert rows["work"].device_ms == pytest.approx(rows["slow_add"].total_ms, rel=1e-3)
    assert len(trace.arrows) == 302
    assert all(launch["cat"] == "launch" and launch["ts"] <= run["ts"] + SLACK_US for launch, run in trace.arrows)
    routes = {(trace.title_of(a), trace.title_of(b)) for a, b in trace.arrows if b["name"] == "slow_add"}
    assert len(routes) == len({stream for _, stream in routes}) == 2
    assert len({thread for thread, _ in routes} - {"MainThread"}) == 1
    assert {trace.title_of(event) for event in trace.named("work")} == {"MainThread", "helper"}


@pytest.mark.parametrize("cupti", [True, False])
def test_host_and_device_share_one_clock(device, delay, tmp_path, cupti):
    with spoc.record_profile(cupti=cupti) as recording:
        for _ in range(4):
            with spoc.span("launch and wait"):
                delay(5), device.synchronize()
            spoc.kernel_stats()  # so that each is read by itself
            time.sleep(0.01)
    trace = trace_of(recording.profile, tmp_path)
    for around, kernel in zip(trace.named("launch and wait"), trace.named("slow_add"), strict=True):
        assert around["ts"] - SLACK_US <= kernel["ts"]
        assert kernel["ts"] + kernel["dur"] <= around["ts"] + around["dur"] + 25 * SLACK_US


def test_a_profile_and_the_statistics_leave_each_other_alone(fake):
    add = slow_add_kernel(fake)
    with spoc.record_profile() as recording:
        assert not spoc.is_enabled()
        add(None, None, 0, 0, 1_000_000, grid=1, block=1)
        with spoc.with_profiling():
            add(None, None, 0, 0, 3_000_000, grid=1, block=1)
        assert spoc.get_kernel_stats("slow_add").invocations == 1
        spoc.reset_stats(), spoc.disable()
        add(None, None, 0, 0, 2_000_000, grid=1, block=1), fake.synchronize()
    (row,) = recording.profile.rows
    assert (row.calls, row.total_ms, row.median_ms) == pytest.approx((3, 6, 2), abs=0.01)
    assert row.std_ms == pytest.approx(np.std([1, 2, 3]))
    assert spoc.Stream._recorder is None
    assert spoc.kernel_stats() == []


def test_profiles_nest_and_survive_an_error(one_device):
    def fail():
        with spoc.record_profile() as inner:
            recordings.append(inner)
            with pytest.raises(spoc.SpocError, match="after the `with` block"):
                _ = inner.profile
            spoc.zeros(one_device, 16)
            raise KeyError

    with spoc.record_profile() as outer:
        recordings = [outer]
        spoc.zeros(one_device, 16)
        with pytest.raises(KeyError):
            fail()
    assert [rows_of(recording)["fill"].calls for recording in recordings] == [2, 1]


def test_the_instruments_of_measure_stay_out(device, delay):
    spoc.bench.measure(device, lambda: delay(0.01), budget_ms=10)
    with spoc.record_profile() as recording:
        spoc.bench.measure(device, lambda: delay(0.01), budget_ms=10)
    assert list(rows_of(recording)) == ["slow_add"]


def test_an_impossible_time_is_reported_as_lost(fake):
    fake._context.distort = lambda ms: -1.0
    with spoc.record_profile() as recording:
        spoc.zeros(fake, 1), fake.synchronize()
    assert (recording.profile.rows, recording.profile.lost) == ((), 1)
    assert "no time for 1" in str(recording.profile)


def test_a_full_timeline_says_so_and_the_totals_stay_whole(tmp_path):
    times = np.random.default_rng(0).uniform(1, 3, 20_000)
    with spoc.record_profile(max_events=100) as recording:
        for ms in times:
            spoc.record_kernel_invocation("step", ms)
    (row,), trace = recording.profile.rows, trace_of(recording.profile, tmp_path)
    assert (row.calls, row.total_ms, row.std_ms, row.max_ms) == pytest.approx(
        (20_000, times.sum(), times.std(), times.max())
    )
    assert row.median_ms == pytest.approx(2, abs=0.1)
    assert (len(trace.slices), trace.data["otherData"]["dropped"]) == (100, 19_900)
    assert "19,900 more were dropped" in str(recording.profile)


def test_memory_is_bounded_however_many_events_names_and_threads(monkeypatch):
    monkeypatch.setattr(collector, "_MAX_NAMES", 20)
    gathered, sizes, ids = collector.Collector(1000), [], np.arange(1, 5001)
    tracemalloc.start()
    try:
        for step in range(400):
            slices, calls = columns(ids * 0, 0, ids, 1000 + step, ids), columns(ids, 0, ids, 1)
            gathered.add(Batch([Label("kernel", f"k{step}", "fake:0")], [Track("", step, "")], slices, calls))
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(sizes[300:]) < max(sizes[:100]) + 100_000
    profile = gathered.finish()
    assert (len(profile.rows), sum(row.calls for row in profile.rows)) == (21, 2_000_000)
    assert profile.rows[0].name == collector.OTHER_NAMES in profile.notes[-1]
    assert profile.rows[0].median_ms == pytest.approx(1.21e-3, rel=0.02)  # the samples come from the whole run


def test_spans_decorate_recurse_and_may_overlap(tmp_path):
    @spoc.span("down")
    def down(levels):
        return levels and down(levels - 1)

    first, second = spoc.span("first"), spoc.span("second")
    with spoc.record_profile() as recording:
        down(2)
        first.__enter__(), second.__enter__(), first.__exit__(), second.__exit__()  # as two coroutines do
    trace = trace_of(recording.profile, tmp_path)
    trace.assert_matches(recording.profile.rows)
    assert len(trace.named("down")) == 3
    assert sorted(trace.titles.values()) == ["MainThread", "MainThread (overlapping)"]


def test_a_thread_with_no_spans_works_for_the_span_around_it(fake):
    helper = threading.Thread(target=lambda: slow_add_kernel(fake)(None, None, 0, 0, 5_000_000, grid=1, block=1))
    with spoc.record_profile() as recording:
        with spoc.span("backward"):
            helper.start(), helper.join()
        with spoc.span("idle"):
            fake.synchronize()
    assert [rows_of(recording)[name].device_ms for name in ("backward", "idle")] == pytest.approx([5, 0], abs=0.01)


@pytest.mark.parametrize("options", [{"name": 3}, {"name": "a", "flops": -1}, {"name": "a", "dtype": "int32"}])
def test_a_bad_span_is_refused(options):
    with pytest.raises(spoc.SpocError, match=r"must be|named by text"):
        spoc.span(**options)


def test_a_span_is_a_range_of_the_vendors_tools(monkeypatch):
    calls = []
    monkeypatch.setattr("spoc.profiling.spans._markers", lambda: [(calls.append, lambda: calls.append("pop"))])
    with pytest.raises(KeyError), spoc.span("outer"), spoc.span("é"):
        raise KeyError
    assert calls == [b"outer", "é".encode(), "pop", "pop"]


def test_profiler_starts_and_stops_once_however_it_nests(fake):
    calls = []
    fake._context.start_capture_range = lambda: calls.append("start")
    fake._context.stop_capture_range = lambda: calls.append("stop")
    with spoc.Profiler(fake) as outer:
        with spoc.Profiler(fake), outer:
            pass
        assert calls == ["start"]
    with pytest.raises(KeyError), outer:
        raise KeyError
    assert calls == ["start", "stop"] * 2


def test_profiler_warns_where_no_tool_listens(cpu):
    with (
        pytest.warns(spoc.SpocWarning, match="no tool such as Nsight") as caught,
        spoc.Profiler(cpu),
        spoc.Profiler(cpu),
    ):
        pass
    assert len(caught) == 1
