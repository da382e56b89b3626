"""Tolerances, and checksums on the device."""

import numpy as np
import pytest

import spoc
from spoc.checking import checksum
from spoc.checking.tolerance import Tolerance, find_difference

pytestmark = pytest.mark.untimed


@pytest.mark.parametrize(
    ("dtype", "actual", "expected", "passes"),
    [
        ("float32", [1.00005, 1e-5, np.nan, np.inf], [1, 0, np.nan, np.inf], True),
        ("float32", [1.001], [1], False),
        ("float32", [2e-20], [1e-20], False),
        ("float32", [np.nan], [1], False),
        ("float32", [1e30], [np.inf], False),
        ("float32", [0, 0], [0, 0], True),
        ("float64", [1 + 1e-7], [1], False),
        ("float16", [1.004], [1], True),
        ("bfloat16", [1.02], [1], True),
        ("bfloat16", [1.2], [1], False),
        ("int64", [2**60 + 1], [2**60], False),
    ],
)
def test_tolerances_suit_the_dtype(dtype, actual, expected, passes):
    actual = np.array(actual, spoc.device_dtype(dtype))
    assert (find_difference(actual, np.array(expected), Tolerance()) is None) is passes


def test_given_tolerances_are_used():
    assert find_difference(np.array([1.5]), np.array([1.0]), Tolerance(atol=0.6)) is None
    assert "element [1, 0] is 2" in find_difference(
        np.array([[5], [2]]), np.array([[5], [1]]), Tolerance(rtol=0.1, atol=0)
    )


@pytest.mark.parametrize("start", [0, 1])
def test_a_checksum_sees_any_change(device, start):
    values = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
    variants = [
        values,
        np.roll(values, 4),
        np.roll(values, 1024),
        *(values ^ (np.arange(len(values)) == at) for at in (1, 65_536, 99_999)),
    ]
    sums = [checksum.on_device(spoc.to_device(device, variant, "uint8")[start:]) for variant in [values, *variants]]
    assert sums[0] == sums[1]
    assert len(set(sums)) == len(variants)
