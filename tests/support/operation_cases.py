"""Random cases of every operation, and what the operations' tests share."""

import math
import random

import attrs
import numpy as np
from hypothesis import settings, strategies as st

import spoc
from spoc import options
from spoc.checking.tolerance import find_difference
from spoc.compiler.plan import load_plan
from spoc.ops.attention import Attention
from spoc.ops.convolution import _convolution
from spoc.ops.core.plan_builder import builder_for
from spoc.ops.core.ranking import candidates_of
from spoc.ops.elementwise import _case_for as elementwise_case
from spoc.ops.layer_norm import LayerNorm
from spoc.ops.matmul.case import Matmul
from spoc.ops.reduction import Reduction
from spoc.ops.rms_norm import RmsNorm
from spoc.ops.softmax import Softmax
from spoc.ops.transpose import Transpose

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-13}
DTYPES = list(TOLERANCES)
dtypes = st.sampled_from(DTYPES)
sizes = st.one_of(st.integers(1, 200), st.integers(1, 40).map(lambda size: 8 * size))
offsets = st.sampled_from([0, 0, 1])
# Each example compiles a kernel, which a CPU's drivers do slowly.
few = settings(max_examples=10 if any(device.info.kind == "gpu" for device in spoc.list_devices()) else 3)


def _size(rng, most):
    size = int(math.exp(rng.uniform(0, 1) ** 0.5 * math.log(most)))
    step = rng.choice([1, 1, 8, 64])
    return max(size // step * step, 1) if size >= step else size


def random_case(operation, rng, dtype=None, scale=1):
    dtype = dtype or rng.choice(DTYPES)
    coin, tf32 = lambda: rng.random() < 0.5, dtype == "float32" and rng.random() < 0.4
    if operation == "matmul":
        m, n, k = (_size(rng, most * scale) for most in (300, 300, 600))
        batch, shared = rng.choice([1, 1, 3]), rng.choice("ab-")
        layout = {"is_a_batched": batch > 1 and shared != "a", "is_b_batched": batch > 1 and shared != "b"}
        layout |= {"transpose_a": coin(), "transpose_b": coin()}
        return Matmul(m=m, n=n, k=k, batch=batch, dtype=dtype, tf32=tf32, **layout)
    if operation == "convolution":
        taps, channels = [rng.randint(1, 4) for _ in "rs"], rng.choice([1, 3, 8, 20, 64, 128])
        x = (rng.randint(1, 4), *(size + rng.randint(0, 10 * scale) for size in taps), channels)
        stride, padding = [rng.randint(1, 3) for _ in "yx"], [rng.randint(0, 2) for _ in "yx"]
        return attrs.evolve(_convolution(x, (_size(rng, 150), *taps, channels), stride, padding, dtype), tf32=tf32)
    if operation == "attention":
        length, key_heads = _size(rng, rng.choice([8, 200 * scale])), rng.randint(1, 2)
        heads = {"batch": rng.randint(1, 2), "key_heads": key_heads, "heads": key_heads * rng.randint(1, 2)}
        keys, width = length if coin() else _size(rng, 600 * scale), rng.choice([32, 64, 80, 128])
        causal = rng.choice([False, True, "end" if length <= keys else True])
        return Attention(length=length, keys=keys, width=width, causal=causal, dtype=dtype, tf32=tf32, **heads)
    long = _size(rng, 200_000 * scale)
    few = _size(rng, max(min(400_000 * scale // long, 3000), 2))
    if operation == "reduction":
        outer, length, inner = rng.choice([(few, long, 1), (1, long, 1), (1, long, few), (2, few, long), (long, 5, 3)])
        kind = rng.choice(["sum", "sum", "mean", "min", "max"])
        return Reduction(outer=outer, length=length, inner=inner, kind=kind, dtype=dtype)
    if operation == "transpose":
        rows, columns = rng.choice([(few, long), (long, few), (_size(rng, 400), _size(rng, 400)), (5, 7)])
        return Transpose(batch=rng.choice([1, 3]), rows=rows, columns=columns, dtype=dtype)
    if operation == "elementwise":
        return elementwise_case((long,), dtype)
    case = {"softmax": Softmax, "layer_norm": LayerNorm, "rms_norm": RmsNorm}[operation].for_shape((few, long), dtype)
    item = case.item_bytes
    return attrs.evolve(case, **{name: rng.choice([0, item, item, max(item, 4)]) for name in case.tuned_vectors})


def random_params(case, target, rng, kernel=None):
    """Unless one is named, each kernel is as likely as any other, however few its candidates."""
    by_kernel = {}
    for candidate in candidates_of(case, target):
        by_kernel.setdefault(candidate.params.get("KERNEL"), []).append(candidate.params)
    return rng.choice(by_kernel[kernel] if kernel else rng.choice(list(by_kernel.values())))


def normal(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(spoc.device_dtype(dtype))


def among_nans(device, array, offset=0):
    """A view `offset` elements into a buffer of NaNs, which shows any stray read."""
    return Guarded(device, array, offset).view


class Guarded:
    def __init__(self, device, array, offset=0):
        self._padded = np.full(array.size + 256 + offset, np.nan, array.dtype)
        self._inside = slice(128 + offset, -128)
        self._padded[self._inside] = array.reshape(-1)
        self._whole = spoc.to_device(device, self._padded)
        self.view = self._whole[self._inside].reshape(array.shape)

    @classmethod
    def output(cls, device, shape, dtype, offset=0):
        return cls(device, np.full(shape, np.nan, spoc.device_dtype(dtype)), offset)

    def numpy(self):
        """The view's elements, once it is seen that nothing around them was written."""
        whole = self._whole.numpy()
        assert np.isnan(np.delete(whole, self._inside).astype(np.float32)).all(), "a write went astray"
        return whole[self._inside].reshape(self.view.shape)


def assert_close(actual, exact, dtype, size=1.0):
    """`size` is that of the terms that an element comes from."""
    tolerance = TOLERANCES[dtype]
    assert (actual.dtype, actual.shape) == (spoc.device_dtype(dtype), np.shape(exact))
    np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=tolerance, atol=tolerance * size)


class Unguarded:
    """An allocation of its own, so that a sanitizer sees the first step past it."""

    def __init__(self, device, array):
        self.view = spoc.to_device(device, array)
        self.numpy = self.view.numpy


def check_configuration(device, case, target, params, place=Guarded):
    inputs, expected, tolerance = case.example(np.random.default_rng(1))
    out = place(device, np.full(case.shapes[0], np.nan, spoc.device_dtype(case.dtype)))
    plan = load_plan(device, builder_for(case, target, params).plan, options.default_cache_dir())
    plan([out.view, *(place(device, x).view if isinstance(x, np.ndarray) else x for x in inputs)])
    assert np.isfinite(expected.astype(np.float32)).all()
    difference = find_difference(out.numpy(), expected, tolerance)
    assert difference is None, (difference, case, params)


def check_random_configuration(device, target, operation, seed, dtype=None, scale=1):
    rng = random.Random(seed)
    case = random_case(operation, rng, dtype, scale)
    check_configuration(device, case, target, random_params(case, target, rng))
