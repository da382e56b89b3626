"""Every kernel that can run on CUDA compiles for sm_80 and sm_90a."""

from pathlib import Path

import attrs
import fake_backend
import pytest

import spoc
from spoc.ops.matmul.case import Case
from spoc.ops.matmul.problem import family_for, space_and_favourites
from spoc.testing import test_language

ROOT = Path(spoc.__file__).parent.parent
GPU = attrs.evolve(
    fake_backend.INFO,
    kind=spoc.DeviceKind.GPU,
    features=frozenset(spoc.Feature),
    compute_units=108,
    max_threads_per_block=1024,
    max_shared_bytes=163 << 10,
)
FILES = {
    "backends/spoc_cuda/hold.cu": [("spoc_hold", {})],
    "spoc/bench/flush.cl": [
        (name, {"ELEMENT": e, "READS": 16}) for name, e in [("spoc_flush", "uchar"), ("spoc_empty", "uint")]
    ],
    "spoc/bench/peak_arithmetic.cl": [("spoc_arithmetic", {"VECTOR": "double", "CHAINS": 12})],
    "spoc/bench/peak_memory.cl": [("spoc_stream", {"SPAN": 4, "WRITE": 1})],
    "spoc/bench/peak_tensor.cu": [("spoc_arithmetic", {"WARPGROUP": 0}), ("spoc_arithmetic", {"WARPGROUP": 1})],
    "spoc/tuning/checksum.cl": [("spoc_checksum", {"WORD": "uchar", "EACH": 64, "PAIRS": 32})],
    "spoc/testing/delay.cl": [("slow_add", {})],
}
THROUGH_PLANS = {"spoc/ops/matmul/shared_tiled.cl", "spoc/ops/matmul/tensor_core.cu"}
NEVER_ON_CUDA = {"spoc/ops/matmul/register_tiled.cl", "backends/spoc_opencl/copy.cl"}

pytestmark = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])


def test_each_kernel_file(nvrtc, target):
    found = {str(p.relative_to(ROOT)) for folder in ("spoc", "backends") for p in (ROOT / folder).rglob("*.c[lu]")}
    assert found == FILES.keys() | THROUGH_PLANS | NEVER_ON_CUDA
    for path, kernels in FILES.items():
        for name, defines in kernels:
            if target == "sm_90a" or not defines.get("WARPGROUP"):
                assert nvrtc(target, ROOT / path, name, defines).log == ""


def test_the_portable_subset(nvrtc, target):
    for source in (test_language.EXPRESSIONS_KERNEL, test_language.ATOMICS_KERNEL, test_language.HALF_KERNEL):
        assert nvrtc(target, source, "f", {"UNROLL": 2}).log == ""


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (50001, 50003, 37), (3, 20, 100)])
def test_matmul(nvrtc, target, dtype, shape):
    case = Case(*shape, dtype)
    for info in (GPU, attrs.evolve(GPU, features=frozenset()))[: 1 + (shape[0] == 3)]:
        family = family_for(info, dtype)
        default = space_and_favourites(case, info, family)[1][0]
        for launch in family.plan(case, default, (0, 0, 0)).launches:
            binary = nvrtc(target, launch.source, launch.name, launch.defines)
            assert (len(binary.parameters), binary.log) == (len(launch.args), "")
