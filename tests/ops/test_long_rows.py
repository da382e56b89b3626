"""Softmax and the norms on rows that a cluster of blocks holds, and on rows of an odd width."""

import random

import attrs
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import spoc
from spoc import ops
from spoc.compiler.targets import target_for
from spoc.ops.core.catalogue import case_for
from spoc.ops.core.kernel_target import KernelTarget
from spoc.ops.core.plan_builder import builder_for
from spoc.ops.core.ranking import candidates_of, default_params
from tests.support.operation_cases import assert_close, check_configuration, dtypes, normal

pytestmark = pytest.mark.untimed
each_operation = pytest.mark.parametrize("operation", ["softmax", "layer_norm", "rms_norm"])


@each_operation
def test_long_rows_are_read_once_where_there_are_clusters(nvrtc, operation):
    for arch, kernel in (("sm_90a", "cluster"), ("sm_80", None)):
        info = target_for(arch)[1]
        for dtype in ("float32", "bfloat16"):
            case = case_for(info, operation, (512, 131072), dtype)
            assert default_params(case, KernelTarget(info)).get("KERNEL") == kernel


@each_operation
@pytest.mark.parametrize("width", [50257, 131072])
def test_two_kernels_serve_every_number_of_rows(h100, operation, width):
    kernels = set()
    for rows in (1, 2, 3, 5, 8, 9, 17, 64, 65, 300, 513, 2048):
        case = case_for(h100.info, operation, (rows, width), "bfloat16")
        kernels.update(builder_for(case, h100, default_params(case, h100)).plan.texts(h100.info.language))
    assert len(kernels) <= 2


row_counts = st.integers(1, 7) | st.integers(1, 150)  # several clusters may share each of the fewest


@each_operation
@settings(max_examples=5)
@given(row_counts, st.integers(1100, 17000), st.sampled_from([0, 0, 1, 6]), dtypes, st.integers(0, 2**32))
def test_any_cluster_gives_numpys_result(hopper, operation, rows, packs, more, dtype, seed):
    rng, target = random.Random(seed), KernelTarget(hopper.info)
    case = case_for(hopper.info, operation, (rows, 8 * packs + more), dtype)
    every = [found.params for found in candidates_of(case, target) if found.params["KERNEL"] == "cluster"]
    case = attrs.evolve(
        case, **{name: rng.choice([0, case.item_bytes, max(case.item_bytes, 4)]) for name in case.tuned_vectors}
    )
    check_configuration(hopper, case, target, rng.choice(every or [default_params(case, target)]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [7, 70])
def test_masks_and_means_far_from_zero(hopper, dtype, rows):
    x = normal((rows, 131071), dtype)
    x[1, :-2], x[2], x[3, 1], x[4, 70_000], x[5, 100:] = -np.inf, -np.inf, np.nan, np.inf, -1e30
    with np.errstate(invalid="ignore"):
        terms = np.exp((wide := x.astype(np.float64)) - wide.max(1, keepdims=True))
    assert_close(ops.softmax(spoc.to_device(hopper, x)).numpy(), terms / terms.sum(1, keepdims=True), dtype, 0)

    x = (normal((rows, 131071), "float32") + np.float32(1e5 if dtype == "float32" else 100)).astype(x.dtype)
    x[1, 0], x[2], x[3, -1] = 1e9, 7, np.nan
    x[4, 64:128], x[5, 500], x[6, : 131071 // 2] = -1e6, np.inf, 0  # the first two spoil a warp's estimate of its mean
    with np.errstate(invalid="ignore"):
        centred = (wide := x.astype(np.float64)) - wide.mean(1, keepdims=True)
        exact = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    assert_close(ops.layer_norm(spoc.to_device(hopper, x)).numpy(), exact, dtype, 3)


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 135), ("float32", 131)])
def test_weights_follow_rows_that_start_anywhere_in_a_pack(device, dtype, width):
    """With a GPU's kernel on any device. The nine rows start at each place, and the weights end within a pack."""
    target = KernelTarget(attrs.evolve(device.info, kind=spoc.DeviceKind.GPU, max_threads_per_block=128))
    case = attrs.evolve(case_for(device.info, "layer_norm", (9, width), dtype), bias_bytes=4)
    check_configuration(device, case, target, default_params(case, target))
