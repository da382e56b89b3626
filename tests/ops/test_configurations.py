"""Any valid configuration of any operation gives NumPy's result."""

import attrs
import pytest
from hypothesis import given, settings, strategies as st

import spoc
from spoc.ops.core.kernel_target import KernelTarget, Switches
from tests.support.operation_cases import check_random_configuration

pytestmark = [pytest.mark.untimed, pytest.mark.parametrize("operation", list(spoc.Operation))]
seeds = st.integers(0, 2**32)
switches = st.builds(
    Switches,
    index_bits=st.sampled_from([None, 64]),
    alignment=st.sampled_from([16, 16, 8, 64]),
    **dict.fromkeys(
        ("tail_split", "vectorize", "wide_vectors", "async_copy", "tma", "wgmma", "warp_specialized", "elect"),
        st.sampled_from([True, True, True, False]),
    ),
)


def test_a_random_configuration(device, operation):
    is_gpu = device.info.kind == "gpu"

    @settings(max_examples=16 if is_gpu else 3)
    @given(seeds, switches)
    def check(seed, chosen):
        check_random_configuration(device, KernelTarget(device.info, chosen), operation, seed, scale=3 if is_gpu else 1)

    check()


@settings(max_examples=3)
@given(seed=seeds)
def test_a_gpus_configuration_is_right_on_a_cpu_too(cpu, operation, seed):
    info = attrs.evolve(cpu.info, kind=spoc.DeviceKind.GPU, max_threads_per_block=128)
    check_random_configuration(cpu, KernelTarget(info), operation, seed)
