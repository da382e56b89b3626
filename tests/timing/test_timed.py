"""`timed`, beyond what the conformance suite asks of every backend."""

import math

import pytest

import spoc
from spoc.testing.delay import slow_add_kernel


@pytest.mark.parametrize("reading", [-1.0, math.nan])
def test_an_impossible_time_is_an_error_and_is_never_counted(fake, reading):
    fake._context.distort = lambda ms: reading
    with pytest.raises(spoc.DeviceError, match="impossible time"):
        spoc.timed(fake, lambda: None)
    spoc.with_profiling(lambda: spoc.zeros(fake, 1))
    assert spoc.kernel_stats() == []


def test_events_do_not_leak(fake):
    add, other = slow_add_kernel(fake), fake.create_stream()

    def fail():
        add(None, None, 0, 0, 0, grid=1, block=1, stream=other)
        raise KeyError

    counts = []
    for _ in range(3):
        with pytest.raises(KeyError):
            spoc.timed(fake, fail)
        spoc.create_event(fake), spoc.create_timer(fake)
        counts.append(fake._context.live_events)
    assert counts[0] == counts[-1]


def test_timed_covers_pytorchs_and_cupys_current_streams(cuda, torch, cupy):
    delay = spoc.testing.Delay(cuda)

    def on_torch():
        torch.cuda._sleep(100_000_000)

    def on_cupy():
        delay(50, cuda.wrap_stream(cupy.cuda.get_current_stream()))

    assert spoc.timed(cuda, on_torch)[1] > 20
    with spoc.use_stream(cuda.create_stream()):
        assert spoc.timed(cuda, on_torch)[1] > 20
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        assert spoc.timed(cuda, on_torch)[1] > 20
        assert spoc.timed(cuda, on_cupy)[1] > 20
