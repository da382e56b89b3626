"""spoc's own backends offer the abilities that are declared for them."""

import pytest

import spoc
from spoc import abilities, registry
from spoc.abilities import has_ability

pytestmark = pytest.mark.untimed


def test_an_ability_needs_all_of_its_members_unless_one_is_named():
    class Partial:
        def recognise_queue(self, candidate): ...

    assert not has_ability(Partial(), abilities.FOREIGN_QUEUES)
    assert not has_ability(Partial(), abilities.FOREIGN_QUEUES, "callers_queue")
    assert has_ability(Partial(), abilities.FOREIGN_QUEUES, "recognise_queue")
    assert not has_ability(None, abilities.QUEUE_IDENTITY)


def test_each_backend_has_its_own(device):
    is_cuda = device.backend == "cuda"
    function = spoc.compile_kernel(device, "__kernel void f(int n) {}", "f")._function
    assert has_ability(function, abilities.TENSOR_MAPS) is is_cuda
    assert has_ability(registry.load_backend(device.backend), abilities.TARGET_COMPILERS) is is_cuda
    assert has_ability(device.default_stream._queue, abilities.CAPTURE_STATUS) is is_cuda
    assert has_ability(device._context, abilities.PYOPENCL_ARRAYS) is not is_cuda
    assert has_ability(device.default_stream._queue, abilities.QUEUE_IDENTITY)
