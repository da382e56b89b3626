"""Elementwise, transpose and reductions on a GPU's kernels, where rows start anywhere and have any length."""

import itertools

import attrs
import pytest
from hypothesis import given, settings, strategies as st

from spoc.compiler.targets import target_for
from spoc.ops.core.axes import inverse_of
from spoc.ops.core.kernel_target import KernelTarget
from spoc.ops.core.plan_builder import builder_for
from spoc.ops.core.ranking import default_params
from spoc.ops.elementwise import Elementwise
from spoc.ops.elementwise.expression import to_c
from spoc.ops.reduction import Reduction
from spoc.ops.transpose import Transpose
from tests.support.odd_rows import EACH_WAY, Trial, broadcast, reduce, run_way, transpose

pytestmark = pytest.mark.untimed


@given(st.one_of(st.integers(1, 70), st.integers(1, 2**31 - 1)), st.integers(0, 2**31 - 1))
def test_multiplying_by_the_inverse_divides(size, number):
    inverse = inverse_of(size)
    assert -(2**31) <= inverse < 0
    for each in (number, number - number % size, max(number - number % size - 1, 0), 2**31 - 1):
        assert 2 * each * (inverse % 2**32) >> 32 >> (size - 1).bit_length() == each // size


@pytest.mark.parametrize("way", EACH_WAY)
def test_each_way_of_reading_is_exact(one_device, way):
    run_way(one_device, way, dtype="bfloat16")


@pytest.mark.parametrize("operation", [broadcast, transpose, reduce])
def test_any_candidate_is_exact_on_any_rows(one_device, operation):
    @settings(max_examples=10 if one_device.info.kind == "gpu" else 2)
    @given(st.integers(0, 2**32))
    def check(seed):
        operation(Trial(one_device, seed))

    check()


def default_plan(case, target):
    return builder_for(case, target, default_params(case.as_tuned(), target)).plan


@pytest.mark.parametrize("most_threads", [32, 128, 1024])
def test_every_shape_has_a_default_that_fits_the_device(h100, most_threads):
    target = KernelTarget(attrs.evolve(h100.info, max_threads_per_block=most_threads))
    for rows, columns, dtype in itertools.product((1, 11, 17, 70001), (1, 11, 16, 70001), ("bfloat16", "float64")):
        for case in (
            Transpose(batch=3000, rows=rows, columns=columns, dtype=dtype),
            Transpose(rows=rows, columns=columns, dtype=dtype),
            Reduction(outer=1, length=rows, inner=columns, dtype=dtype),
        ):
            assert max(step.block for step in default_plan(case, target).launches) <= most_threads


@pytest.mark.parametrize(("outer", "length", "inner"), [(1, 32768, 1101), (1, 10**7, 1), (7, 500_001, 1)])
def test_a_long_sum_is_shared_out_within_one_launch(h100, outer, length, inner):
    plan = default_plan(Reduction(outer=outer, length=length, inner=inner, dtype="bfloat16"), h100)
    (step,) = plan.launches
    assert step.grid >= h100.info.compute_units
    assert plan.compile(target_for("sm_90a")[0], h100.info.language, None)[0].log == ""


def test_an_expression_has_one_kernel_for_any_number_of_odd_rows(h100):
    def texts(rows):
        axes = (1101, 1, 1, 1), (rows, 1101, 1101, 0)
        case = Elementwise(code=to_c("x * w", ("x", "w")), count=rows * 1101, axes=axes, dtype="bfloat16")
        return tuple(default_plan(case, h100).texts(h100.info.language))

    assert len(set(map(texts, (2, 7, 300, 32768)))) == 1
