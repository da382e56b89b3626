import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

import spoc
from tests.support.operation_cases import Guarded, among_nans, assert_close, dtypes, few, normal, offsets, sizes

pytestmark = pytest.mark.untimed

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def operands(m, n, k, dtype):
    return normal((m, k), dtype, 1), normal((k, n), dtype, 2)


def assert_product(actual, a, b):
    assert_close(actual, a.astype(np.float64) @ b.astype(np.float64), a.dtype.name, a.shape[-1] ** 0.5)


@few
@given(sizes, sizes, sizes, dtypes, st.tuples(offsets, offsets, offsets), st.booleans(), st.booleans())
def test_matmul_equals_numpys(device, m, n, k, dtype, shifts, turn_a, turn_b):
    a, b = operands(m, n, k, dtype)
    out = Guarded.output(device, (m, n), dtype, shifts[0])
    left, right = (
        among_nans(device, a.T if turn_a else a, shifts[1]),
        among_nans(device, b.T if turn_b else b, shifts[2]),
    )
    assert spoc.ops.matmul(left, right, out=out.view, transpose_a=turn_a, transpose_b=turn_b) is out.view
    assert_product(out.numpy(), a, b)


@pytest.mark.parametrize(
    ("shape", "dtype", "alpha", "beta", "activation"),
    [
        ((70, 136, 40), "bfloat16", 0.25, -2, "gelu"),
        ((33, 51, 29), "float16", 1, 1, "silu"),
        ((8, 24, 9000), "bfloat16", 0.01, 3, "relu"),  # split along k, on a GPU
        ((8, 21, 9000), "float32", 0.01, 3, "tanh"),
        ((70, 136, 40), "float64", -1, 0, "sigmoid"),
        ((5, 7, 0), "float32", 2, 0.5, None),
    ],
)
def test_the_epilogue(device, shape, dtype, alpha, beta, activation):
    (a, b), bias = operands(*shape, dtype), normal(shape[1:2], dtype)
    old = normal(shape[:2], dtype) if beta else np.full(shape[:2], np.nan, a.dtype)  # with beta 0, out is not read
    out, (left, right, shift) = Guarded(device, old), (among_nans(device, x) for x in (a, b, bias))
    spoc.ops.matmul(left, right, out=out.view, alpha=alpha, beta=beta, bias=shift, activation=activation)
    a, b, bias, old = (np.nan_to_num(x.astype(np.float64)) for x in (a, b, bias, old))
    assert_close(out.numpy(), ACTIVATIONS[activation](alpha * a @ b + beta * old + bias), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batches_broadcast_as_in_numpy(one_device, dtype):
    for first, second in [((3,), (3,)), ((2, 3), ()), ((), (3,)), ((2, 1), (3,)), ((1,), (2, 1)), ((0,), (1,))]:
        a, b = normal((*first, 17, 24), dtype), normal((*second, 24, 9), dtype)
        assert_product(spoc.ops.matmul(spoc.to_device(one_device, a), spoc.to_device(one_device, b)).numpy(), a, b)


def test_tf32_is_used_only_when_asked_for(cuda):
    a, b = operands(200, 136, 500, "float32")
    left, right, exact = spoc.to_device(cuda, a), spoc.to_device(cuda, b), a.astype(np.float64) @ b
    products = (spoc.ops.matmul(left, right, tf32=tf32).numpy() for tf32 in (False, True))
    full, short = (np.linalg.norm(product - exact) / np.linalg.norm(exact) for product in products)
    assert full < 1e-6 < 1e-4 < short < 4e-4


def test_another_librarys_transposed_view_is_taken_in_place(torch):
    x, weight = torch.randn(3, 50, 72, device="cuda").half(), torch.randn(40, 72, device="cuda").half()
    assert_product(spoc.ops.matmul(x, weight.T).numpy(), x.cpu().numpy(), weight.T.cpu().numpy())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_more_than_2_to_the_31_elements(roomy_gpu, dtype):
    a, b = operands(66_000, 33_000, 9, dtype)
    product = spoc.ops.matmul(spoc.to_device(roomy_gpu, a), spoc.to_device(roomy_gpu, b))
    assert_product(product[-3:].numpy(), a[-3:], b)
    ones = np.zeros((33_000, 8), a.dtype)
    ones[-8:] = np.eye(8)
    assert np.array_equal(
        spoc.ops.matmul(product, spoc.to_device(roomy_gpu, ones))[-1].numpy(), product[-1][-8:].numpy()
    )


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_empty_operands(one_device, m, n, k):
    product = spoc.ops.matmul(spoc.empty(one_device, (m, k)), spoc.empty(one_device, (k, n)))
    assert np.array_equal(product.numpy(), np.zeros((m, n)))


def test_out_may_be_an_operand_and_a_stream_may_be_named(one_device):
    a, b = operands(40, 40, 40, "float32")
    left = spoc.to_device(one_device, a)
    spoc.ops.matmul(left, spoc.to_device(one_device, b), out=left, beta=1, stream=one_device.create_stream())
    assert_close(left.numpy(), a.astype(np.float64) @ b + a, "float32", 6)


def test_nan_and_infinity_reach_only_their_own_rows(device):
    a, b = operands(5, 7, 3, "bfloat16")
    a[1, 2], a[4, 0] = np.nan, np.inf
    product = spoc.ops.matmul(spoc.to_device(device, a), spoc.to_device(device, b)).numpy().astype(np.float32)
    assert np.isnan(product).all(axis=1).tolist() == [False, True, False, False, False]
    assert np.isfinite(product).all(axis=1).tolist() == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda new: {"a": new((2, 3)), "b": new((2, 3))}, r"\(m, k\) and \(k, n\), and got \(2, 3\) and \(2, 3\)"),
        (lambda new: {"a": new(2)}, r"got \(2,\)"),
        (lambda new: {"a": new((2, 2, 2)), "b": new((3, 2, 2))}, "do not broadcast"),
        (lambda new: {"b": new((2, 2), "float64")}, "b is float64"),
        (lambda new: {"a": new((2, 2), "int32"), "b": new((2, 2), "int32")}, "not int32"),
        (lambda new: {"a": np.zeros((2, 2))}, "a must be on a device"),
        (lambda new: {"b": None}, "b must be on a device"),
        (lambda new: {"out": new((2, 3))}, r"out must have shape \(2, 2\)"),
        (lambda new: {"out": new((2, 2)).read_only()}, "read-only"),
        (lambda new: {"bias": new(3)}, r"bias must have shape \(2,\)"),
        (lambda new: {"beta": 1}, "Pass out="),
        (lambda new: {"alpha": "2"}, "alpha must be a number"),
        (lambda new: {"activation": "swish"}, "one of relu, gelu"),
    ],
)
def test_wrong_operands_show_what_was_expected(one_device, misuse, message):
    def new(*spec):
        return spoc.zeros(one_device, *spec)

    with pytest.raises(spoc.SpocError, match=message):
        spoc.ops.matmul(**{"a": new((2, 2)), "b": new((2, 2))} | misuse(new))
