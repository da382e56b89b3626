"""Random products and convolutions whose operands have strides, with NaN in the gaps."""

import itertools
import random

import attrs
import numpy as np

import spoc
from spoc import options
from spoc.checking.tolerance import find_difference
from spoc.compiler.plan import load_plan
from spoc.ops.core.plan_builder import builder_for
from spoc.ops.matmul.product import Strides
from tests.support.operation_cases import Guarded, random_case, random_params


def _strides(sizes, columns, rng, step):
    """For three axes in any order, with gaps. Each is a multiple of `step`."""
    found, length = [0] * 3, columns
    for axis in rng.choice([(2, 1, 0)] * 3 + list(itertools.permutations(range(3)))):
        found[axis] = -(-(length + rng.choice([0, 0, 1, 20])) // step) * step
        length = found[axis] * sizes[axis]
    return Strides(*found)


def _spread(array, x):
    """The memory of `x` from its first element to its last."""
    shape, strides = (*x.counts, x.rows, x.columns), (*x.strides, 1)
    memory = np.full(
        1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)), np.nan, array.dtype
    )
    places = sum(map(np.multiply, np.indices(shape, sparse=True), strides))
    memory[places] = array.reshape(shape)
    return memory


def check_strided_configuration(device, target, operation, seed, dtype=None, scale=1, place=Guarded, kernel=None):
    """Runs a candidate of the contiguous case, as a stored winner is run."""
    rng = random.Random(seed)
    case = random_case(operation, rng, dtype, scale)
    if case.batch > 1:
        case = attrs.evolve(case, batch=6, outer_batch=rng.choice([1, 2, 3]))
    step = rng.choice([1, 8, 8, 8])
    a_strides, b_strides = (_strides((*x.counts, x.rows), x.columns, rng, step) for x in case.operands)
    strided = attrs.evolve(case, a_strides=a_strides, b_strides=b_strides)
    assert strided.label == case.label
    params = random_params(strided.as_tuned(), target, rng, kernel)
    (a, b, *rest), expected, tolerance = case.example(np.random.default_rng(1))
    out = place(device, np.full(case.shapes[0], np.nan, spoc.device_dtype(case.dtype)))
    operands = [place(device, _spread(*pair)).view for pair in zip((a, b), strided.operands, strict=True)]
    load_plan(device, builder_for(strided, target, params).plan, options.default_cache_dir())(
        [out.view, *operands, *rest]
    )
    difference = find_difference(out.numpy(), expected, tolerance)
    assert difference is None, (difference, strided, params)
