"""A backend's own objects, used directly."""

import struct

import numpy as np

import spoc
from spoc import protocol, registry

STORE = "__kernel void store(__global int* x, int value) { x[get_global_id(0)] = value; }"


def test_the_backend_implements_every_protocol(device):
    context = device._context
    memory, event, pair = context.allocate(16), context.create_event(), context.create_event_pair()
    assert isinstance(registry.load_backend(device.backend), protocol.BACKEND)
    assert isinstance(device._compiler, protocol.COMPILER)
    assert isinstance(context, protocol.CONTEXT)
    assert isinstance(device.default_stream._queue, protocol.QUEUE)
    assert isinstance(spoc.compile_kernel(device, STORE, "store")._function, protocol.FUNCTION)
    assert isinstance(memory, protocol.MEMORY)
    assert isinstance(event, protocol.EVENT)
    assert isinstance(pair, protocol.EVENT_PAIR)
    assert event.device == pair.device == device.info
    memory.free(), event.destroy(), pair.destroy()


def test_the_device_describes_itself(device):
    info = device.info
    assert spoc.get_device(info.id) is device
    assert info.id.startswith(f"{device.backend}:")
    assert all([info.name, info.driver, info.hardware_id, device._compiler.fingerprint])
    assert 0 < info.max_allocation <= info.total_memory
    assert min(info.compute_units, info.warp_size, info.max_threads_per_block, info.max_shared_bytes) >= 1
    assert list(info.cache_sizes) == sorted(info.cache_sizes)


def test_a_queue_runs_its_commands_in_order(device):
    queue, memory = device._context.create_queue(), device._context.allocate(64)
    function = spoc.compile_kernel(device, STORE, "store")._function
    result = np.empty(16, np.int32)
    queue.fill(memory.region(0, 64), 0xFF, 64)
    queue.upload(memory.region(4, 8), np.array([1, 2], np.int32).view(np.uint8))
    queue.launch(function, (2, 1, 1), (1, 1, 1), 0, [memory.region(12, 8), struct.pack("=i", 7)])
    queue.copy(memory.region(36, 16), memory.region(4, 16), 16)
    queue.download(result.view(np.uint8), memory.region(0, 64))
    assert result.tolist() == [-1, 1, 2, 7, 7, -1, -1, -1, -1, 1, 2, 7, 7, -1, -1, -1]
    queue.destroy(), memory.free()


def test_an_event_is_done_only_after_the_work_before_it(device, delay):
    event = device._context.create_event()
    for _ in range(2):  # it can be recorded again
        delay(200)
        event.record(device.default_stream._queue)
        assert not event.is_done()
        event.synchronize()
        assert event.is_done()
    event.destroy()


def test_a_queue_waits_for_the_event_as_it_was_recorded(device, delay):
    slow, waiting, idle = (device.create_stream() for _ in range(3))
    gate, slow_end, waiting_end = (device._context.create_event() for _ in range(3))
    delay(100, slow)
    slow_end.record(slow._queue)
    gate.record(slow._queue)
    waiting._queue.wait(gate)
    gate.record(idle._queue)
    waiting_end.record(waiting._queue)
    waiting_end.synchronize()
    assert slow_end.is_done()
    gate.destroy(), slow_end.destroy(), waiting_end.destroy()


def test_synchronizing_the_device_covers_every_stream(device, delay):
    stream, event = device.create_stream(), device._context.create_event()
    delay(100, stream)
    event.record(stream._queue)
    device.synchronize()
    assert event.is_done()
    event.destroy()
