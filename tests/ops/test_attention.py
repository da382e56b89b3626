"""Attention's masks, widths and layouts, in each of its kernels."""

import random

import attrs
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import spoc
from spoc import ops, options
from spoc.checking.tolerance import find_difference
from spoc.compiler.plan import load_plan
from spoc.compiler.targets import target_for
from spoc.ops.attention.case import Attention
from spoc.ops.core.calling import Call
from spoc.ops.core.case_data import case_as_data, case_from
from spoc.ops.core.kernel_target import KernelTarget
from spoc.ops.core.plan_builder import builder_for
from spoc.ops.core.ranking import default_params
from spoc.ops.core.views import span
from tests.support.operation_cases import assert_close, normal, random_params

pytestmark = pytest.mark.untimed


def exact_attention(q, k, v, causal):
    q, k, v = (np.repeat(np.asarray(x, np.float64), q.shape[1] // x.shape[1], axis=1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * q.shape[3] ** -0.5
    length, keys = scores.shape[2:]
    if causal:
        scores = np.where(np.tri(length, keys, keys - length if causal == "end" else 0), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return weights @ v / weights.sum(axis=3, keepdims=True)


def random_strides(rng, shape):
    """The first three axes in any order, with gaps after each."""
    strides, reach = [0] * 3, shape[3]
    for axis in rng.sample(range(3), 3):
        strides[axis] = reach + 8 * rng.choice([0, 0, 1, 40])
        reach = strides[axis] * shape[axis]
    return tuple(strides)


def random_strided_case(rng, scale):
    length = rng.choice([1, 1, rng.randint(2, 16), rng.randint(17, 60 * scale)])
    key_heads, keys = rng.randint(1, 3), rng.randint(1, rng.choice([20, 150 * scale, 400 * scale]))
    case = Attention(
        dtype=rng.choice(["bfloat16", "float16", "float32"]),
        batch=rng.randint(1, scale),
        heads=key_heads * rng.choice([1, 2, 3, 8]),
        key_heads=key_heads,
        length=length,
        keys=keys,
        width=rng.choice([64, 80, 96, 128, 256, 16 * rng.randint(1, 16)]),
        causal=rng.choice([False, True, *["end"] * 2 * (length <= keys)]),
    )
    return attrs.evolve(case, strides=tuple(random_strides(rng, shape) for shape in case.shapes))


def inside(memory, shape, strides):
    return np.lib.stride_tricks.as_strided(memory, shape, [memory.itemsize * stride for stride in (*strides, 1)])


def check_among_nans(device, case, params, info=None):
    """Each array's memory ends with its last element, and has NaNs in its gaps."""
    (*inputs, scale), expected, tolerance = case.example(np.random.default_rng(1))
    layouts, buffers = list(zip(case.shapes, case.pitches, strict=True)), []
    for (shape, strides), values in zip(layouts, [np.nan, *inputs], strict=True):
        memory = np.full(span(shape, (*strides, 1)), np.nan, spoc.device_dtype(case.dtype))
        inside(memory, shape, strides)[...] = values
        buffers.append(spoc.to_device(device, memory))
    plan = builder_for(case, KernelTarget(info or device.info), params).plan
    load_plan(device, plan, options.default_cache_dir())([*buffers, scale])
    written = buffers[0].numpy()
    assert find_difference(inside(written, *layouts[0]), expected, tolerance) is None, (case, params)
    assert np.isfinite(written.astype(np.float32)).sum() == expected.size, "a write went astray"
    return plan


def test_any_configuration_takes_any_layout(device):
    is_cuda, target = device.backend == "cuda", KernelTarget(device.info)

    @settings(max_examples=10 if is_cuda else 2)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        case = random_strided_case(rng, 6 if is_cuda else 2)
        params = random_params(case.as_tuned(), target, rng)
        if params.get("KERNEL", "portable") == "portable" and not target.is_cpu:  # wide ones compile slowly there
            case = attrs.evolve(case, width=min(case.width, 48))
        check_among_nans(device, case, params)

    check()


@pytest.mark.parametrize("units", [3, 9])
def test_the_portable_kernel_splits_a_long_cache_on_a_gpu(one_device, units):
    """With 9 units, the last of 17 splits has one key, which only the last query sees."""
    info = attrs.evolve(one_device.info, kind=spoc.DeviceKind.GPU, features=frozenset(), compute_units=units)
    case = Attention(dtype="float32", batch=1, heads=6, key_heads=2, length=3, keys=513, width=16, causal="end")
    plan = check_among_nans(one_device, case, default_params(case, KernelTarget(info)), info)
    assert [step.name for step in plan.launches] == ["attend", "merge"]


@pytest.mark.parametrize(("length", "launches"), [(1, 1), (37, 2)])
def test_decoding_merges_few_splits_itself(cuda, length, launches):
    case = Attention(dtype="float16", batch=1, heads=4, key_heads=1, length=length, keys=2049, width=128, causal="end")
    if spoc.Feature.TENSOR_CORES not in cuda.info.features:
        pytest.skip("needs tensor cores")
    params = {"KERNEL": "decode", "TILE_Q": 64, "TILE_K": 64, "PARTS": 1, "STAGES": 3, "BLOCKS": 2}
    assert len(check_among_nans(cuda, case, params).launches) == launches


@pytest.mark.parametrize(
    ("sharing", "length", "keys", "causal", "launches"),
    [(7, 38, 2205, "end", 2), (1, 700, 2500, "end", 2), (5, 3, 9000, False, 2), (3, 50, 50, True, 1)],
    ids=["rows left over", "splits that a tile does not see", "many splits", "a short prompt"],
)
def test_hoppers_kernel_packs_heads_and_splits_keys(hopper, sharing, length, keys, causal, launches):
    sizes = {"batch": 1, "heads": 2 * sharing, "key_heads": 2, "length": length, "keys": keys, "width": 128}
    case, rng = Attention(dtype="bfloat16", causal=causal, **sizes), random.Random(keys)
    case = attrs.evolve(case, strides=tuple(random_strides(rng, shape) for shape in case.shapes))
    params = {"KERNEL": "hopper", "TILE_Q": 128, "TILE_K": 128, "STAGES": 2, "TURNS": 1, "QUERY_STAGES": 2}
    assert len(check_among_nans(hopper, case, params).launches) == launches


@pytest.mark.parametrize(("batch", "length", "keys"), [(1, 136, 8000), (3, 38, 12_000), (2, 15, 30_000)])
def test_a_few_dozen_queries_on_a_long_cache_fill_an_h100(h100, batch, length, keys):
    sizes = {"batch": batch, "heads": 28, "key_heads": 4, "length": length, "keys": keys, "width": 128}
    case = Attention(dtype="bfloat16", causal="end", **sizes)
    params = default_params(case, h100)
    assert params["KERNEL"] == "hopper"
    assert builder_for(case, h100, params).main.grid >= 96


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "keys", "width", "grids"),
    [(1, 14, 2, 12_973, 64, [26]), (1, 8, 1, 131_072, 128, [128, 64]), (15, 32, 32, 6428, 80, [1440])],
    ids=["a short cache is merged in one launch", "a long one fills the device", "no last wave of a few long blocks"],
)
def test_how_decoding_is_split(h100, batch, heads, key_heads, keys, width, grids):
    sizes = {"batch": batch, "heads": heads, "key_heads": key_heads, "length": 1, "keys": keys, "width": width}
    case = Attention(dtype="bfloat16", causal=False, **sizes)
    assert [step.grid for step in builder_for(case, h100, default_params(case, h100)).plan.launches] == grids


def test_the_mask_at_the_end_continues_a_causal_prompt(one_device):
    q, k, v = (normal((1, heads, 150, 80), "bfloat16", seed) for seed, heads in enumerate((6, 2, 2)))
    whole, cache = exact_attention(q, k, v, True), [spoc.to_device(one_device, x) for x in (k, v)]
    for length in (1, 5, 150):
        actual = ops.attention(spoc.to_device(one_device, q[:, :, -length:].copy()), *cache, causal="end")
        assert_close(actual.numpy(), whole[:, :, -length:], "bfloat16")


@pytest.mark.parametrize(
    ("length", "width", "causal", "message"),
    [
        (9, 32, "end", "the first of 9 queries would see none of the 8 keys"),
        (8, 32, "last", """False, True or "end", not 'last'"""),
        (8, 272, False, r"multiple of 16 up to 256, not 272\.$"),
    ],
)
def test_what_is_refused(one_device, length, width, causal, message):
    q, k = (spoc.empty(one_device, (1, 1, rows, width), "float32") for rows in (length, 8))
    with pytest.raises(spoc.ArgumentError, match=message):
        ops.attention(q, k, k, causal=causal)


@pytest.mark.parametrize("causal", [False, True, "end"])
def test_a_recorded_case_keeps_its_mask(causal):
    case = Attention(dtype="float16", batch=1, heads=4, key_heads=2, length=3, keys=9, width=80, causal=causal)
    assert case_from("attention", case.label, case_as_data(case)) == case


@pytest.fixture
def new(one_device):
    """Makes random tensors: on the GPU if there is one."""
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    place = "cuda" if one_device.backend == "cuda" and torch.cuda.is_available() else "cpu"
    if place == "cpu" and one_device.info.kind != "cpu":
        pytest.skip("needs a CPU device, or PyTorch with CUDA")
    torch.manual_seed(0)
    return lambda *shape, dtype="bfloat16": torch.randn(shape, dtype=getattr(torch, dtype), device=place)


def error_of(actual, q, k, v, causal):
    exact = exact_attention(*(x.double().cpu().numpy() for x in (q, k, v)), causal)
    return np.linalg.norm(actual.double().cpu().numpy() - exact) / np.linalg.norm(exact)


def test_a_models_views_are_used_in_place(new, monkeypatch):
    monkeypatch.setattr(Call, "dense", None)
    q, k, v = (x.transpose(1, 2) for x in new(2, 70, 10, 80).split([6, 2, 2], dim=2))
    out = new(2, 70, 6, 80)
    spoc.torch.attention(q, k, v, True, out=out.transpose(1, 2))
    assert error_of(out.transpose(1, 2), q, k, v, True) < 5e-3

    cache = new(2, 2, 2, 400, 80)
    for keys in (300, 299, 70):
        cache[:, :, :, keys:] = np.nan
        k, v = cache[:, :, :, :keys]
        assert error_of(spoc.torch.attention(q[:, :, -3:], k, v, "end"), q[:, :, -3:], k, v, "end") < 5e-3

    k, v = (x[:1, :1].expand(2, 6, 70, 80) for x in (k, v))
    assert error_of(spoc.torch.attention(q, k, v), q, k, v, False) < 5e-3


def test_other_views_are_copied(new):
    q, k, v = new(1, 2, 80, 70).mT, new(1, 2, 70, 83)[..., 1:81], new(1, 2, 1, 80).expand(1, 2, 70, 80)
    assert error_of(spoc.torch.attention(q, k, v), q, k, v, False) < 5e-3


@pytest.mark.parametrize("length", [1, 300])
def test_float32_is_as_accurate_as_float32_over_many_keys(cuda, length):
    """Values of one sign show a sum that is truncated at each step."""
    q, k, v = (normal((1, 2, rows, 128), "float32", seed) for seed, rows in enumerate((length, 20_000, 20_000)))
    for values in (v, v + 3):
        actual = ops.attention(*(spoc.to_device(cuda, x) for x in (q, k, values))).numpy()
        exact = exact_attention(q, k, values, False)
        assert np.linalg.norm(actual - exact) < 1.5e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize(("length", "keys"), [(1, 3000), (700, 700)], ids=["decoding", "a prompt"])
def test_results_repeat_on_several_streams_and_in_graphs(cuda, torch, length, keys):
    """Both kernels count their blocks in memory that no other launch may be using."""
    inputs = [
        [torch.randn(4, heads, rows, 128, device="cuda").bfloat16() for heads, rows in [(16, length), *[(4, keys)] * 2]]
        for _ in range(4)
    ]
    first = [spoc.torch.attention(*each, "end") for each in inputs]
    assert error_of(first[0][:1], *(x[:1] for x in inputs[0]), "end") < 5e-3
    graphs, streams = [torch.cuda.CUDAGraph() for _ in inputs], [torch.cuda.Stream() for _ in range(8)]
    replayed, found = [], []
    for graph, each in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            replayed.append(spoc.torch.attention(*each, "end"))
    torch.cuda.synchronize()
    for turn in range(80):
        at = turn % 4
        with torch.cuda.stream(streams[turn % 8]):
            if turn < 8:
                torch.cuda._sleep(20_000_000)  # so that the launches queue up, and then run together
            if turn % 8 < 4:
                found.append((at, spoc.torch.attention(*inputs[at], "end")))
            else:
                graphs[at].replay()
                found.append((at, replayed[at].clone()))
    torch.cuda.synchronize()
    assert all(torch.equal(result, first[at]) for at, result in found)


@pytest.mark.parametrize(("length", "kernel"), [(1, "decode"), (4096, "tensor_core")])
def test_turing_uses_its_tensor_cores_for_float16(nvrtc, length, kernel):
    compiler, info = target_for("sm_75")
    case = Attention(dtype="float16", batch=1, heads=32, key_heads=8, length=length, keys=4096, width=64)
    params = default_params(case, KernelTarget(info))
    plan = builder_for(case, KernelTarget(info), params).plan
    (binary,) = plan.compile(compiler.with_flags([], keeps_assembly=True), info.language, None)
    assert (params["KERNEL"], "mma.sync" in binary.assembly) == (kernel, True)


def test_a_model_needs_four_kernels_for_all_lengths(h100):
    kernels = set()
    for size in [*range(1, 70), *range(70, 9000, 61)]:
        for length, causal in [(size, True), (1, False)]:
            sizes = {"batch": 1, "heads": 16, "key_heads": 4, "length": length, "keys": size, "width": 128}
            case = Attention(dtype="bfloat16", causal=causal, **sizes)
            plan = builder_for(case, h100, default_params(case, h100)).plan
            kernels |= {(step.source.text, *step.defines.items()) for step in plan.launches}
    assert len(kernels) <= 4
