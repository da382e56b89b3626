"""matmul and conv2d read views in place."""

import attrs
import pytest
from hypothesis import given, settings, strategies as st

import spoc
from spoc.ops.core import calling, replay
from spoc.ops.core.kernel_target import KernelTarget, Switches
from tests.support.strided_products import check_strided_configuration

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytestmark = pytest.mark.untimed
products = pytest.mark.parametrize("operation", ["matmul", "convolution"])
seeds = st.integers(0, 2**32)


@products
def test_any_candidate_takes_strides(device, operation):
    is_gpu = device.info.kind == "gpu"

    @settings(max_examples=8 if is_gpu else 1)
    @given(seeds, st.sampled_from([True, True, False]))
    def check(seed, tma):
        check_strided_configuration(device, KernelTarget(device.info, Switches(tma=tma)), operation, seed)

    check()


@pytest.mark.parametrize("kernel", ["resizable", "direct"])
def test_each_of_hoppers_16_bit_kernels_takes_strides(hopper, kernel):
    @settings(max_examples=12)
    @given(seeds)
    def check(seed):
        check_strided_configuration(hopper, KernelTarget(hopper.info), "matmul", seed, "bfloat16", kernel=kernel)

    check()


@products
def test_a_gpus_candidate_takes_strides_on_a_cpu_too(one_device, operation):
    info = attrs.evolve(one_device.info, kind=spoc.DeviceKind.GPU, max_threads_per_block=128)
    check_strided_configuration(one_device, KernelTarget(info), operation, seed=3, dtype="float32")


@pytest.fixture(scope="module")
def new():
    """Makes a view of this shape among NaNs, with its axes in this order in memory."""
    import spoc.torch  # noqa: F401

    place, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

    def make(shape, order, gap):
        whole = torch.full([shape[axis] + gap for axis in order], torch.nan, dtype=dtype, device=place)
        view = whole.permute([order.index(axis) for axis in range(len(shape))])
        view = view[tuple(slice(gap, None) for _ in shape)]
        return view.copy_(torch.randint(-2, 3, shape))

    return make


@pytest.fixture
def no_copies(monkeypatch):
    for module in (calling, replay):
        monkeypatch.setattr(module, "contiguous_copy", lambda array: pytest.fail(f"copied {array.stride()}"))


@st.composite
def matrices(draw, new, batch, rows, columns):
    """Any order of the axes that leaves one of the last two contiguous. Some of the batch is expanded or left out."""
    batch = batch[draw(st.integers(0, len(batch))) :]
    shape = [*(draw(st.sampled_from([size, size, 1])) for size in batch), rows, columns]
    last = len(shape) - draw(st.integers(1, 2))
    order = [*draw(st.permutations([axis for axis in range(len(shape)) if axis != last])), last]
    view = new(shape, order, draw(st.sampled_from([0, 8, 8, 1])))
    return view.expand(*batch, rows, columns) if draw(st.booleans()) else view


def test_matmul_reads_views_in_place(new, no_copies):
    @settings(max_examples=40)
    @given(st.data(), st.lists(st.integers(1, 3), max_size=3), st.sampled_from([(40, 72), (40, 72), (1, 72), (40, 1)]))
    def check(data, batch, sizes):
        a, b = data.draw(matrices(new, batch, sizes[0], 24)), data.draw(matrices(new, batch, 24, sizes[1]))
        for _ in range(2):  # the first call of a kind, and its repeat
            assert spoc.torch.matmul(a, b).equal(a @ b)  # sums of small whole numbers are exact

    check()


def test_conv2d_reads_views_in_place(new, no_copies):
    orders = st.permutations(range(3)).map(lambda order: [*order, 3])

    @settings(max_examples=12)
    @given(orders, orders, st.sampled_from([0, 8]), st.booleans())
    def check(image_order, filter_order, gap, expands):
        x, w = new((2, 7, 6, 64), image_order, gap), new((24, 2, 3, 64), filter_order, gap)
        x = x[:1].expand(x.shape) if expands else x
        exact = torch.nn.functional.conv2d(*(each.cpu().double().permute(0, 3, 1, 2) for each in (x, w)), None, 2, 1)
        assert spoc.torch.conv2d(x, w, 2, 1).cpu().equal(exact.permute(0, 2, 3, 1).to(x.dtype))

    check()


def test_rows_that_repeat_or_overlap_are_read_in_place(new, no_copies):
    line, b = new((400,), [0], 0), new((24, 72), [0, 1], 0)
    for a in (line[:24].expand(40, 24), line.unfold(0, 24, 8)[:40], line.unfold(0, 40, 8)[:24].T):
        assert spoc.torch.matmul(a, b).equal(a @ b)


def test_heads_of_a_projection_take_one_launch(new, monkeypatch):
    q, k = (new((2, 3, length, 24), [0, 2, 1, 3], 8) for length in (40, 72))
    cases, run = [], calling.Call.run
    monkeypatch.setattr(calling.Call, "run", lambda call, case, *rest: cases.append(case) or run(call, case, *rest))
    assert spoc.torch.matmul(q, k.mT, alpha=2.0).equal(2 * q @ k.mT)
    assert {case.label.partition(" of ")[0] for case in cases} == {"6"}


def test_other_views_are_copied(new):
    a, b = new((40, 48), [0, 1], 0)[:, ::2], new((24, 72, 2), [0, 1, 2], 0)[..., 0]
    assert spoc.torch.matmul(a, b).equal(a @ b)
