"""CUPTI, NVTX and Nsight. The first few tests need no GPU."""

import ctypes
import itertools
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import spoc
from spoc.profiling import collector, feed
from tests.support.traces import Trace

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings")
from spoc_cuda import names, nvtx, records

RANGED = """
import spoc
device = spoc.get_device("cuda")
names = "early", "outer", "inner", "resumed", "late"
kernels = {name: spoc.compile_kernel(device, f"__kernel void {name}() {{}}", name) for name in names}
def run(name):
    with spoc.span(f"around_{name}"):
        kernels[name](grid=1, block=1)
run("early")
with spoc.Profiler(device):
    run("outer")
    with spoc.Profiler(device):
        run("inner")
    run("resumed")
run("late")
device.synchronize()
"""

LIBRARIES = """
import cupy, torch, triton, triton.language as tl
import spoc

@triton.jit
def by_triton(x):
    tl.store(x, 1.0)

weight = torch.ones(1000, device="cuda", requires_grad=True)
with spoc.span("backward"):
    weight.cos().sum().backward()
x = torch.ones(1000).cuda()
by_triton[(1,)](x)
cupy.RawKernel('extern "C" __global__ void by_cupy() {}', "by_cupy")((1,), (1,), ())
spoc.compile_kernel(spoc.get_device("cuda"), "__kernel void by_spoc(int n) {}", "by_spoc")(1, grid=1, block=1)
x.tanh_()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    x.tanh_()
    __import__("time").sleep(0.3)
    x.tanh_()
graph.replay()
graph.replay()
"""


def test_records_are_read_as_nvidias_own_bindings_lay_them_out(monkeypatch):
    cupti = pytest.importorskip("cupti.cupti", reason="needs cupti-python")
    symbols = [ctypes.create_string_buffer(name) for name in (b"_Z5saxpyPff", b"_Z4mineILi4EEvPf", b"spoc_hold")]
    monkeypatch.setattr(names, "own_symbols", {"_Z4mineILi4EEvPf"})

    def record(layout, kind, **fields):
        newest = max(
            (name for name in dir(cupti) if re.fullmatch(rf"activity_{layout}\d*_dtype", name)),
            key=lambda n: (len(n), n),
        )
        values = np.zeros(1, getattr(cupti, newest))
        for name, value in {"kind": getattr(cupti.ActivityKind, kind), **fields}.items():
            values[name] = value
        return values.tobytes()

    def command(layout, kind, number, **fields):
        times = {"start": 1000 * number, "end": 1100 * number}
        return record(layout, kind, device_id=1, stream_id=7, correlation_id=number, **(times | fields))

    sizes = {f"{part}_{axis}": size for size, (part, axis) in enumerate(itertools.product(("grid", "block"), "xyz"), 2)}
    sizes |= {"registers_per_thread": 40, "static_shared_memory": 100, "dynamic_shared_memory": 20}
    parts = [
        *(
            command("kernel", "CONCURRENT_KERNEL", at, name=ctypes.addressof(symbol), **sizes)
            for at, symbol in enumerate(symbols, 1)
        ),
        command("memcpy", "MEMCPY", 4, copy_kind=cupti.ActivityMemcpyKind.DTOH),
        command("memcpy_pto_p", "MEMCPY2", 5, copy_kind=cupti.ActivityMemcpyKind.PTOP),
        command("memset", "MEMSET", 6, value=9),
        command("memset", "MEMSET", 7, start=0, end=0),
        record("api", "RUNTIME", start=500, end=900, thread_id=42, correlation_id=1),
    ]
    positions = np.cumsum([0, *map(len, parts[:-1])])
    gathered = collector.Collector(100)
    gathered.began_ns = 0
    monkeypatch.setattr(feed, "sinks", [gathered.add])
    for some in (positions[:0], positions[-1:], positions[:-1]):  # a call can come in another buffer
        feed.send_traced("cuda", records.read_records(np.frombuffer(b"".join(parts), np.uint8), some, 0))
    profile = gathered.finish()
    assert [(row.name, row.kind, row.device, round(row.total_ms * 1e6)) for row in profile.rows] == [
        ("fill", "copy", "cuda:1", 600),
        ("copy between devices", "copy", "cuda:1", 500),
        ("copy to host", "copy", "cuda:1", 400),
        ("mine<4>", "kernel", "cuda:1", 200),
        ("saxpy(float*, float)", "kernel", "cuda:1", 100),
    ]
    timeline = profile._timeline
    assert timeline.shapes == (((2, 3, 4), (5, 6, 7), 40, 120, None),)
    assert [track.title for track in timeline.tracks] == ["Thread 42", "Stream 7"]
    assert (profile.lost, timeline.launch_ns[0], timeline.launch_track.tolist()) == (1, 500, [0, -1, -1, -1, -1])


def test_nvtx_is_found_where_the_cuda_extra_put_it():
    if (markers := nvtx.range_markers()) is None:
        (pytest.fail if os.environ.get("SPOC_REQUIRE_NVRTC") else pytest.skip)("needs the cuda extra")
    push, pop = markers
    assert push(b"range") == pop()  # its depth, or the same code for "no tool listens"


def test_other_libraries_kernels_are_seen_with_their_launches(torch, cupy, command, tmp_path):
    pytest.importorskip("triton", reason="needs Triton")
    (tmp_path / "job.py").write_text(LIBRARIES)
    command("profile", "-o", "p.json", "--trace", "t.json", "job.py")
    profile, trace = spoc.report.load(tmp_path / "p.json").profile, Trace(tmp_path / "t.json")
    rows = {row.name: row for row in profile.rows}
    assert [rows[name].calls for name in ("by_triton", "by_cupy", "by_spoc", "copy to device")] == [1] * 4
    assert [row.calls for name, row in rows.items() if "tanh_kernel" in name] == [5]
    assert rows["backward"].device_ms > sum(row.total_ms for name, row in rows.items() if "::sin_kernel" in name) > 0
    trace.assert_matches(profile.rows)
    assert len(trace.arrows) == sum(row.calls for row in profile.rows if row.kind != "span")
    assert (profile.notes, len({trace.title_of(launch) for launch, _ in trace.arrows})) == ((), 2)


def test_with_cupti_taken_spocs_own_kernels_are_still_seen(cuda, cupti):
    log = cuda._context.open_activity_log()
    try:
        with spoc.record_profile() as recording:
            spoc.zeros(cuda, 16)
    finally:
        log.close()
    assert [row.name for row in recording.profile.rows] == ["fill"]
    assert "CUPTI is taken" in recording.profile.notes[0]


def test_cupti_is_free_again_after_a_profile(cuda, cupti):
    delay = spoc.testing.Delay(cuda)
    for _ in range(2):
        with spoc.record_profile() as recording:
            delay(0.2)
        measured = spoc.bench.measure(cuda, lambda: delay(0.2), method="cupti", budget_ms=50)
        assert recording.profile.notes == ()
        assert recording.profile.rows[0].total_ms == pytest.approx(measured.median_ms, rel=0.2)


def test_what_ran_before_a_fault_is_written(cuda, counters_alone, python, tmp_path):
    wild = "spoc.compile_kernel(device, '__kernel void wild(long at) { *(__global int*)at = 1; }', 'wild')"
    (tmp_path / "job.py").write_text(
        f"import time{RANGED}time.sleep(1)\n{wild}(8, grid=1, block=1)\ndevice.synchronize()"
    )
    done = python("-m", "spoc", "profile", "-o", "p.json", "job.py", check=False)
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1)
    assert "no time for 1 of the commands" in done.stdout
    assert {"early", "late"} <= {row.name for row in spoc.report.load(tmp_path / "p.json").profile.rows}


def test_ncu_sees_only_the_kernels_inside_profiler_and_their_spans(cuda, counters_alone, child_env):
    ncu = shutil.which("ncu") or pytest.skip("needs Nsight Compute")
    options = ["--profile-from-start", "off", "--nvtx", "--clock-control", "none", "--metrics", "launch__grid_size"]
    done = subprocess.run([ncu, *options, sys.executable, "-c", RANGED], env=child_env, capture_output=True, text=True)
    if re.search("ERR_NVGPUCTRPERM|LibraryNotLoaded", done.stdout):
        pytest.skip("ncu may not profile on this machine")
    assert re.findall(r'Profiling "(\w+)', done.stdout) == ["outer", "inner", "resumed"], done.stdout + done.stderr
    assert re.findall(r"around_(\w+)", done.stdout) == ["outer", "inner", "resumed"]
