"""`explain` with a GPU's counters."""

import itertools
import json
import runpy
import sys

import pytest

import spoc
from spoc.bench import explain
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("counters_alone")

CASES = ROOT / "examples" / "benchmarks" / "explain_cases.py"
OTHER_FORMS = """
#include <cuda_fp16.h>
__global__ void product(float* c, const half* a, const half* b, int n) {
  int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += __half2float(a[row * n + k]) * __half2float(b[k * n + column]);
  c[row * n + column] = sum;
}
__global__ void spin(float* y, int paths) {
  float value = y[threadIdx.x];
  if (threadIdx.x % paths) for (int i = 0; i < 4096; i++) value = value * value + 0.1f;
  else for (int i = 0; i < 4096; i++) value = value * 0.5f + 0.2f;
  y[blockIdx.x * blockDim.x + threadIdx.x] = value;
}
__global__ void add_up(float* y, int stride) { atomicAdd(y + stride * (blockIdx.x * blockDim.x + threadIdx.x), 1); }
__global__ void straggle(float* y) {
  for (int i = 0; i < (blockIdx.x ? 1 : 2000); i++) y[threadIdx.x] = __sinf(y[threadIdx.x]);
}
"""
TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def gather(y, x):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + 16 * at))

gather[(4096,)](torch.empty(1 << 22, device="cuda"), torch.empty(1 << 26, device="cuda"))
"""


def counted(device, fn, **options):
    found = explain(device, fn, **options)
    if lacks := [note for note in found.notes if note.startswith("Without")]:
        pytest.skip(lacks[0])
    return found


@pytest.mark.parametrize("is_flawed", [True, False])
def test_a_planted_flaw_is_named_first_and_its_twin_is_not_told_so(cuda, cupti, is_flawed):
    cases = runpy.run_path(str(CASES))
    launches = {flaw: spoc.span(flaw)(launch) for flaw, launch in cases["planted"](cuda, is_flawed).items()}
    found = counted(cuda, lambda: [launch() for launch in launches.values()])
    findings = {kernel.launched_by: kernel.findings[: 1 if is_flawed else None] for kernel in found.kernels}
    named = {flaw: words in "".join(findings[flaw]) for flaw, words in cases["WORDS"].items()}
    assert named == dict.fromkeys(named, is_flawed), str(findings)


def test_other_forms_of_the_flaws_are_named_too(cuda, cupti):
    names = "product", "spin", "add_up", "straggle"
    product, spin, add_up, straggle = (spoc.compile_kernel(cuda, OTHER_FORMS, name) for name in names)
    x, y, units = spoc.zeros(cuda, 1 << 20, "float16"), spoc.zeros(cuda, 1 << 25), cuda.info.compute_units
    launches = {
        "tensor cores": product.bind(y, x, x, 1024, grid=(64, 64), block=(16, 16)),
        "last wave": spin.bind(y, 1, grid=units + 1, block=1024),
        "wave is part-filled": spin.bind(y, 1, grid=units + 1, block=256, shared_bytes=cuda.info.max_shared_bytes),
        "diverge": spin.bind(y, 2, grid=16 * units, block=256),
        "queue for a few addresses": add_up.bind(y, 0, grid=1024, block=256),
        "atomics are uncoalesced": add_up.bind(y, 16, grid=8192, block=256),
        "work is uneven": straggle.bind(y, grid=64 * units, block=256),
    }
    found = counted(cuda, lambda: [spoc.span(words)(launch)() for words, launch in launches.items()])
    assert {k.launched_by for k in found.kernels if k.launched_by in k.findings[0]} == launches.keys(), str(found)
    assert [(k.flops, k.dtype) for k in found.kernels if k.name == "product"] == [(2 * 1024**3, "float32")]


def test_each_librarys_kernels_are_counted_among_many_launches(cuda, cupti, torch, cupy):
    x, half = torch.randn(1 << 26, device="cuda"), torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    weight, small = torch.ones(1 << 20, device="cuda", requires_grad=True), torch.ones(8, device="cuda")
    of_cupy = cupy.from_dlpack(x)

    def fn():
        x.mul(3), half @ half, weight.cos().sum().backward(), cupy.negative(of_cupy)
        return [small.neg_() for _ in range(1500)]

    found = counted(cuda, fn)
    by_origin = {kernel.launched_by: kernel for kernel in found.kernels}
    scale, product = by_origin["aten::mul"], by_origin["aten::matmul"]
    assert all(kernel.bound for kernel in found.kernels), found.notes
    assert sum(kernel.calls for kernel in found.kernels if kernel.launched_by == "aten::neg_") == 1500
    assert (scale.flops, scale.dtype, scale.l1_bytes) == (x.numel(), "float32", 2 * x.nbytes)
    assert scale.dram_read_bytes >= 0.9 * x.nbytes
    assert (product.flops, product.dtype) == (pytest.approx(2 * 4096**3, rel=0.01), "tensor bfloat16")
    assert {"CosBackward0", ""} <= by_origin.keys()
    assert len(spoc.report.gather(found)._roofline) >= 2


def test_the_command_explains_a_triton_script(cuda, cupti, torch, spoc_main, monkeypatch, tmp_path):
    pytest.importorskip("triton", reason="needs Triton")
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "job.py").write_text(TRITON)
    code, printed, _ = spoc_main("explain", "--json", "job.py")
    first = json.loads(printed)["kernels"][0]
    assert (code, first["name"], first["grid"]) == (0, "gather", [4096, 1, 1])
    if first["bound"] is None:
        pytest.skip("needs counters")
    assert "loads are uncoalesced" in first["findings"][0]


def test_graphs_changing_launches_and_errors_leave_the_counters_sound(cuda, cupti, torch):
    x, turns = torch.ones(1 << 20, device="cuda"), itertools.count()
    x.tanh_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.tanh_()
    found = counted(cuda, lambda: (x.cos_() if next(turns) % 2 else x.sin_(), graph.replay(), x.mul_(2)))
    assert [kernel.flops for kernel in found.kernels if kernel.bound] == [x.numel()]
    assert any(note.startswith("2 of the kernels have no counts") for note in found.notes)

    calls = iter(range(20))
    with pytest.raises(StopIteration):
        explain(cuda, lambda: (x.mul_(1), next(calls), x.sum()))
    assert spoc.bench.measure(cuda, x.sum, method="cupti", budget_ms=20).median_ms > 0


def test_a_function_that_captures_a_graph_is_counted_by_its_other_launches(cuda, cupti, torch):
    x, stream = torch.ones(1 << 20, device="cuda"), torch.cuda.Stream()

    def fn():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            x.mul_(1), x.mul_(1)
            graph.capture_end()
            x.mul_(1), x.mul_(1), graph.replay()
        stream.synchronize()

    assert x.numel() in [kernel.flops for kernel in counted(cuda, fn, cache="warm").kernels]


def test_without_the_right_to_the_counters_spills_still_show(cuda, cupti, monkeypatch):
    from spoc_cuda import cupti as calls, range_profiler

    def refuse(routine, **_):
        raise calls.CuptiError(routine, "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES")

    monkeypatch.setattr(range_profiler, "call", refuse)
    found = explain(cuda, runpy.run_path(str(CASES))["planted"](cuda, True)["spills"])
    (kernel,) = found.kernels
    assert (kernel.bound, kernel.dram_bytes, kernel.registers, kernel.max_occupancy) == (None, None, 32, 1)
    assert "spill" in kernel.findings[0]
    assert "NVreg_RestrictProfilingToAdminUsers" in found.notes[0]
