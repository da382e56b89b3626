"""Hopper's 16-bit product for small and skinny shapes, which loads straight into registers."""

import attrs
import pytest
from hypothesis import given, settings, strategies as st

import spoc
from spoc.compiler.targets import target_for
from spoc.ops.core.kernel_target import KernelTarget
from spoc.ops.core.plan_builder import builder_for
from spoc.ops.core.ranking import default_params
from spoc.ops.matmul import direct
from spoc.ops.matmul.case import Matmul
from tests.support.operation_cases import check_configuration

pytestmark = pytest.mark.untimed
each_tile = pytest.mark.parametrize("tile", direct.TILES, ids=str)


def params_of(tile, warps):
    return {"KERNEL": "direct", "SPLIT_K": warps, **dict(zip(("TILE_M", "TILE_N", "STAGES"), tile, strict=True))}


def test_it_is_the_default_only_for_small_or_skinny_products(h100):
    def kernel_for(m, n, k, **more):
        return default_params(Matmul(m=m, n=n, k=k, dtype="bfloat16", transpose_b=True, **more), h100)["KERNEL"]

    many = {"batch": 5000, "is_a_batched": True, "is_b_batched": True}
    assert {kernel_for(72, 48, 104), kernel_for(1, 2048, 2048), kernel_for(16, 16, 64, **many)} == {"direct"}
    others = (512, 512, 512), (2048, 2048, 16), (32, 4096, 4096), (64, 65536, 8192), (8, 64, 1 << 18), (8192,) * 3
    assert "direct" not in {kernel_for(*shape) for shape in others}


@each_tile
def test_a_unit_has_registers_for_32_warps(h100, tile):
    case = Matmul(m=64, n=64, k=512, dtype="bfloat16", transpose_b=tile[1] == 8)
    plan = builder_for(case, h100, params_of(tile, 16)).plan
    (binary,) = plan.compile(target_for("sm_90a")[0].with_flags([], keeps_assembly=True), h100.info.language, None)
    assert " 0 bytes stack frame" in binary.report
    assert int(binary.report.partition("Used ")[2].split()[0]) <= 64


def test_tiles_too_many_to_count_are_refused(h100):
    with pytest.raises(spoc.LaunchError, match="too small"):
        builder_for(Matmul(m=40_000, n=40_000, k=64, dtype="float16"), h100, params_of(direct.TILES[0], 1))


@each_tile
def test_a_tile_is_right_at_any_size_and_in_any_layout(hopper, tile):
    sides = st.one_of(st.integers(1, 80), st.integers(1, 20).map(lambda size: 8 * size))

    @settings(max_examples=12)
    @given(sides, sides, st.integers(1, 1300), st.sampled_from([1, 2, 8, 16]), st.booleans(), st.booleans())
    def check(m, n, k, warps, turn_a, turn_b):
        case = Matmul(m=m, n=n, k=k, dtype="bfloat16", transpose_a=turn_a, transpose_b=turn_b)
        for each in (case, attrs.evolve(case, k=k + -k % 8, batch=3, is_a_batched=True, is_b_batched=turn_a)):
            check_configuration(hopper, each, KernelTarget(hopper.info), params_of(tile, warps))

    check()


@pytest.mark.parametrize("n", [72, 75])
def test_the_epilogue(hopper, torch, n):
    m, k = 21, 328
    case = Matmul(m=m, n=n, k=k, dtype="float16", transpose_b=True)
    assert default_params(case, KernelTarget(hopper.info))["KERNEL"] == "direct"
    x, weight, bias, old = (torch.randint(-1, 2, size).cuda().half() for size in ((m, k), (n, k), (n,), (m, n)))
    out = spoc.ops.matmul(x, weight.T, out=old.clone(), alpha=2.0, beta=3.0, bias=bias, activation="relu")
    assert out.equal((2 * x @ weight.T + 3 * old + bias).relu())
    assert spoc.ops.matmul(x, weight.T, out=old.fill_(torch.nan), bias=bias).equal(x @ weight.T + bias)
