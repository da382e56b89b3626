"""Pinned, unified and mapped memory, on the devices that declare them."""

import os
import subprocess
import sys

import numpy as np
import pytest

import spoc

CHILD = """
import sys, spoc
shared = spoc.import_memory(spoc.get_device(sys.argv[1]), int(sys.argv[2]), 8, "int32")
shared.copy_from(shared.numpy() * 2)
shared.device.synchronize()
"""


def needs(device, kind):
    if f"{kind}_memory" not in device.info.features:
        with pytest.raises(spoc.UnsupportedError, match=f"has no {kind} memory"):
            spoc.empty(device, 1, kind=kind)
        pytest.skip(f"{device.id} has no {kind} memory, and says so")


def counting(device, **options):
    return spoc.to_device(device, np.arange(8, dtype=np.int32), **options)


def test_pinned_copies_do_not_make_the_host_wait(device, delay):
    needs(device, "pinned")
    values = np.arange(1 << 20, dtype=np.int32)
    source, result = spoc.to_device(device, values, kind="pinned"), spoc.zeros(device, 1 << 20, "int32", kind="pinned")
    middle, busy = spoc.zeros(device, 1 << 20, "int32"), device._context.create_event()
    delay(200)
    busy.record(device.default_stream._queue)
    middle.copy_from(source)
    result.copy_from(middle)
    assert not busy.is_done()
    with source.stream_synced_mut_slice() as array:  # waits for the upload that reads it
        array[:] = -1
    with result.stream_synced_slice() as array:
        assert np.array_equal(array, values)
        assert not array.flags.writeable
    busy.destroy()


def test_pinned_memory_is_seen_in_place_by_numpy(device):
    needs(device, "pinned")
    pinned = counting(device, kind="pinned")
    view = np.asarray(pinned[2:])
    view[0] = 100
    assert spoc.to_device(device, pinned).tolist() == [0, 1, 100, 3, 4, 5, 6, 7]
    del pinned
    spoc.release_cached_memory(device)
    assert view.tolist() == [100, 3, 4, 5, 6, 7]


def test_a_pinned_array_may_change_after_an_upload(device, delay):
    needs(device, "pinned")
    array = np.asarray(counting(device, kind="pinned"))
    delay(30)
    buffer = spoc.to_device(device, array)
    array[:] = -1
    assert buffer.tolist() == list(range(8))


def test_the_host_and_kernels_share_unified_memory(device, delay):
    needs(device, "unified")
    shared = spoc.zeros(device, 8, "int32", kind="unified")
    with shared[2:].stream_synced_mut_slice() as array:
        array[:] = 5
    delay.add(shared, shared, 1, ms=30, stream=device.create_stream())
    with shared.stream_synced_slice() as array:
        assert array.tolist() == [1, 1, 6, 6, 6, 6, 6, 6]
    assert np.asarray(shared).tolist() == spoc.to_device(device, shared).tolist() == [1, 1, 6, 6, 6, 6, 6, 6]


def test_mapped_memory_is_shared_with_another_process(device, delay):
    needs(device, "mapped")
    shared = counting(device, kind="mapped")
    fd = shared.export_fd()
    try:
        subprocess.run([sys.executable, "-c", CHILD, device.id, str(fd)], pass_fds=[fd], check=True, timeout=120)
        again = spoc.import_memory(device, fd, 8, "int32")
    finally:
        os.close(fd)
    assert spoc.to_device(device, shared).tolist() == list(range(0, 16, 2))
    del shared
    delay.add(again[1:], counting(device), 100, ms=0)
    assert again.tolist() == [0, *range(100, 107)]


def test_a_descriptor_of_something_else_is_refused(device, tmp_path):
    needs(device, "mapped")
    with open(tmp_path / "empty", "wb+") as file, pytest.raises(spoc.ArgumentError, match="is not 32 bytes of"):
        spoc.import_memory(device, file, 8, "int32")
    assert counting(device).tolist() == list(range(8))
