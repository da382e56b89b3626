"""Buffers, views, and their ordering between streams."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.stateful import run_state_machine_as_test

import spoc
from spoc.testing import device_dtypes, host_arrays
from spoc.testing.machine import StreamMachine


def counting(device, count=8):
    return spoc.to_device(device, np.arange(count, dtype=np.int32))


@given(array=host_arrays())
def test_bytes_survive_a_round_trip(device, array):
    expected = np.asarray(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, order="C")
    first = spoc.to_device(device, array)
    second = spoc.empty(device, array.shape, array.dtype)
    second.copy_from(first)
    result = second.numpy()
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()
    assert (second.size, second.num_bytes, second.is_empty) == (array.size, array.nbytes, array.size == 0)


@pytest.mark.parametrize("writeable", [True, False])
def test_a_large_array_survives_a_round_trip(device, writeable):
    array = np.random.default_rng(0).integers(0, 256, 5_000_003, np.uint8)
    array.flags.writeable = writeable
    assert np.array_equal(spoc.to_device(device, array).numpy(), array)


@given(count=st.integers(0, 5000), dtype=device_dtypes())
def test_zeros_are_zero_in_reused_memory(device, count, dtype):
    spoc.to_device(device, np.ones(count, dtype))
    assert spoc.zeros(device, count, dtype).numpy().tobytes() == bytes(count * dtype.itemsize)


@given(source=st.integers(0, 200), target=st.integers(0, 200), count=st.integers(0, 100))
def test_copies_between_views_may_overlap(device, source, target, count):
    model = np.random.default_rng(0).integers(0, 256, 300, np.uint8)
    buffer = spoc.to_device(device, model)
    buffer[target : target + count].copy_from(buffer[source : source + count])
    model[target : target + count] = model[source : source + count]
    assert np.array_equal(buffer.numpy(), model)


@given(start=st.integers(0, 40), count=st.integers(0, 20))
def test_a_kernel_takes_views_at_any_offset(device, delay, start, count):
    target, source = spoc.zeros(device, 64, "int32"), counting(device, 64)
    delay.add(target[start : start + count], source[3 : 3 + count], 100, ms=0)
    expected = np.zeros(64, np.int32)
    expected[start : start + count] = np.arange(3, 3 + count) + 100
    assert np.array_equal(target.numpy(), expected)


def test_a_read_sees_a_slow_write_on_another_stream(device, delay):
    source, middle, result = counting(device), spoc.zeros(device, 8, "int32"), spoc.zeros(device, 8, "int32")
    delay.add(middle, source, 10, ms=50, stream=device.create_stream())
    delay.add(result, middle, 100, ms=0, stream=device.create_stream())
    assert result.numpy().tolist() == list(range(110, 118))


def test_a_write_waits_for_every_reader(device, delay):
    shared, slow, quick = counting(device), spoc.zeros(device, 8, "int32"), spoc.zeros(device, 8, "int32")
    delay.add(slow, shared, 0, ms=80, stream=device.create_stream())
    delay.add(quick, shared, 0, ms=0, stream=device.create_stream())
    writer = device.create_stream()
    shared.copy_from(np.full(8, -1, np.int32), stream=writer)
    assert slow.numpy().tolist() == quick.numpy().tolist() == list(range(8))
    assert shared.numpy().tolist() == [-1] * 8


@pytest.mark.parametrize("count", [8, 1 << 20])
def test_the_host_array_may_change_after_an_upload(device, delay, count):
    array = np.arange(count, dtype=np.int32)
    delay(30)
    buffer = spoc.to_device(device, array)
    array[:] = -1
    assert np.array_equal(buffer.numpy(), np.arange(count))


@pytest.mark.parametrize("release", [False, True])
def test_a_buffer_may_be_dropped_while_work_is_queued(device, delay, release):
    result = spoc.zeros(device, 8, "int32")
    delay.add(result, counting(device), 0, ms=50, stream=device.create_stream())
    gc.collect()
    if release:
        spoc.release_cached_memory(device)
    others = [spoc.to_device(device, np.full(8, -1, np.int32)) for _ in range(8)]
    assert result.numpy().tolist() == list(range(8))
    assert all(other.numpy().tolist() == [-1] * 8 for other in others)


def test_an_allocation_that_cannot_fit_gives_the_limit(device):
    with pytest.raises(spoc.OutOfMemoryError, match=r"limited to [\d.,]+ .iB"):
        spoc.empty(device, device.info.max_allocation + 1, "uint8")
    assert counting(device).numpy().tolist() == list(range(8))


def test_any_program_on_four_streams_matches_numpy(device, delay):
    def unused_twin():
        return spoc.Device(device.backend, device._index, device.info)

    options = settings(max_examples=15, stateful_step_count=40)
    run_state_machine_as_test(lambda: StreamMachine(unused_twin, int(delay.steps_per_ms)), settings=options)


def test_guards_order_outside_code(device, delay):
    first, second, done = device.create_stream(), device.create_stream(), device._context.create_event()
    buffer, seen = spoc.zeros(device, 8, "int32"), np.empty(8, np.int32)
    delay.add(buffer, counting(device), 0, ms=30, stream=first)
    with buffer.device_ptr(second) as pointer:
        assert pointer is not None
        second._queue.download(seen.view(np.uint8), buffer._region)
    assert seen.tolist() == list(range(8))
    with buffer.device_ptr_mut(first):
        delay(30, first)
        first._queue.fill(buffer._region, 0xFF, buffer.num_bytes)
        done.record(first._queue)
    assert buffer.numpy(stream=second).tolist() == [-1] * 8
    assert done.is_done()
    done.destroy()
