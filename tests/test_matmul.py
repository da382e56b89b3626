import random

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spoc
from spoc import options
from spoc.compiler.plan import load_plan
from spoc.ops.matmul import shared_tiled
from spoc.ops.matmul.case import Case
from spoc.ops.matmul.problem import family_for, space_and_favourites

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-13}
sizes = st.one_of(st.integers(1, 200), st.integers(1, 40).map(lambda size: 8 * size))
dtypes = st.sampled_from(list(TOLERANCES))


def operands(m, n, k, dtype):
    rng = np.random.default_rng([m, n, k])
    return [rng.standard_normal(shape).astype(spoc.device_dtype(dtype)) for shape in ((m, k), (k, n))]


def assert_product(actual, a, b):
    tolerance = TOLERANCES[a.dtype.name]
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert actual.dtype == a.dtype
    np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=tolerance, atol=tolerance * a.shape[1] ** 0.5)


def among_nans(device, array, offset):
    """A view `offset` elements into a buffer of NaNs, which shows any stray read or write."""
    padded = np.full(array.size + 128 + offset, np.nan, array.dtype)
    padded[64 + offset : -64] = array.reshape(-1)
    whole = spoc.to_device(device, padded)
    return whole, whole[64 + offset : -64].reshape(array.shape)


@settings(max_examples=12)
@given(m=sizes, n=sizes, k=sizes, dtype=dtypes, offsets=st.tuples(*[st.sampled_from([0, 0, 1])] * 3))
def test_matmul_equals_numpys(device, m, n, k, dtype, offsets):
    a, b = operands(m, n, k, dtype)
    whole, out = among_nans(device, np.full((m, n), np.nan, a.dtype), offsets[0])
    assert spoc.ops.matmul(among_nans(device, a, offsets[1])[1], among_nans(device, b, offsets[2])[1], out=out) is out
    assert_product(out.numpy(), a, b)
    assert np.isnan(whole.numpy().astype(np.float32)).sum() == 128 + offsets[0]


def check_a_random_configuration(device, info, family, case, seed):
    params = space_and_favourites(case, info, family)[0].sample(random.Random(seed))
    a, b = operands(case.m, case.n, case.k, case.dtype)
    whole, out = among_nans(device, np.full((case.m, case.n), np.nan, a.dtype), 0)
    plan = load_plan(device, family.plan(case, params, (0, 0, 0)), options.default_cache_dir())
    plan([out, among_nans(device, a, 0)[1], among_nans(device, b, 0)[1]])
    assert_product(out.numpy(), a, b)
    assert np.isnan(whole.numpy().astype(np.float32)).sum() == 128


@settings(max_examples=8)
@given(case=st.builds(Case, sizes, sizes, sizes, dtypes), seed=st.integers(0, 1000))
def test_any_valid_configuration_equals_numpys(device, case, seed):
    check_a_random_configuration(device, device.info, family_for(device.info, case.dtype), case, seed)


@settings(max_examples=8)
@given(case=st.builds(Case, sizes, sizes, sizes, dtypes), seed=st.integers(0, 1000), bits=st.sampled_from([32, 64]))
def test_the_gpu_kernel_is_right_on_a_cpu_too(cpu, case, seed, bits):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Case, "index_bits", lambda _: bits)
        check_a_random_configuration(cpu, attrs.evolve(cpu.info, kind="gpu"), shared_tiled, case, seed)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_more_than_2_to_the_31_elements(cuda, dtype):
    m, n, k = 66_000, 33_000, 9
    if cuda.info.total_memory < 20 << 30:
        pytest.skip("needs 20 GiB")
    a, b = operands(m, n, k, dtype)
    product = spoc.ops.matmul(spoc.to_device(cuda, a), spoc.to_device(cuda, b))
    assert_product(product[-3:].numpy(), a[-3:], b)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_empty_operands(one_device, m, n, k):
    product = spoc.ops.matmul(spoc.empty(one_device, (m, k)), spoc.empty(one_device, (k, n)))
    assert np.array_equal(product.numpy(), np.zeros((m, n)))


def test_out_may_be_an_operand_and_a_stream_may_be_named(one_device):
    a, b = operands(40, 40, 40, "float32")
    left = spoc.to_device(one_device, a)
    spoc.ops.matmul(left, spoc.to_device(one_device, b), out=left, stream=one_device.create_stream())
    assert_product(left.numpy(), a, b)


def test_nan_and_infinity_reach_only_their_own_rows(device):
    a, b = operands(5, 7, 3, "bfloat16")
    a[1, 2], a[4, 0] = np.nan, np.inf
    product = spoc.ops.matmul(spoc.to_device(device, a), spoc.to_device(device, b)).numpy().astype(np.float32)
    assert np.isnan(product).all(axis=1).tolist() == [False, True, False, False, False]
    assert np.isfinite(product).all(axis=1).tolist() == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda new: (new((2, 3)), new((2, 3)), None), r"\(m, k\) and \(k, n\), and got \(2, 3\) and \(2, 3\)"),
        (lambda new: (new(3), new((3, 2)), None), r"got \(3,\)"),
        (lambda new: (new((2, 2)), new((2, 2), "float64"), None), "b is float64"),
        (lambda new: (new((2, 2), "int32"), new((2, 2), "int32"), None), "not int32"),
        (lambda new: (np.zeros((2, 2)), new((2, 2)), None), "a must be on a device"),
        (lambda new: (new((2, 2)), new((2, 2)), new((2, 3))), r"out must have shape \(2, 2\)"),
        (lambda new: (new((2, 2)), new((2, 2)), new((2, 2)).read_only()), "read-only"),
    ],
)
def test_wrong_operands_show_what_was_expected(one_device, misuse, message):
    a, b, out = misuse(lambda *spec: spoc.zeros(one_device, *spec))
    with pytest.raises(spoc.SpocError, match=message):
        spoc.ops.matmul(a, b, out=out)
