"""Ordering between streams, against a scheduler that is as bad as the recorded waits allow."""

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

import spoc
from spoc.memory import ordering, pool, sharing
from spoc.testing.delay import slow_add_kernel
from spoc.testing.machine import StreamMachine


def run_machine(open_fake, examples):
    options = settings(
        max_examples=examples, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(lambda: StreamMachine(open_fake, 0), settings=options)


def test_any_program_matches_numpy(open_fake):
    run_machine(open_fake, 150)


def test_it_still_does_when_histories_are_merged(open_fake, monkeypatch):
    monkeypatch.setattr(ordering, "_MAX_HISTORY", 2)
    run_machine(open_fake, 60)


def without_conflict(earlier_writes, later_writes):
    def conflicts(self, start, stop, is_write):
        return [
            access.marker
            for access in self.accesses
            if (is_write or access.is_write) and access.start < stop and start < access.stop
            if (access.is_write, is_write) != (earlier_writes, later_writes)
        ]

    return ordering.History, "conflicts", conflicts


def only_the_last_reader(self, new, add=ordering.History.add):
    self.accesses = [access for access in self.accesses if access.is_write or new.is_write]
    add(self, new)


def join_without_waiting(stream, join=ordering.join):
    stream._queue.wait = lambda event: None
    join(stream)
    del stream._queue.wait


MISSING_WAITS = {
    "read after write": without_conflict(True, False),
    "write after read": without_conflict(False, True),
    "write after write": without_conflict(True, True),
    "all but the last reader": (ordering.History, "add", only_the_last_reader),
    "first use of a stream": (ordering, "join", join_without_waiting),
    "free": (pool, "wait_on_host", lambda *_: None),
    "host access": (sharing, "wait_on_host", lambda *_: None),
}


@pytest.mark.parametrize("missing", MISSING_WAITS)
def test_removing_any_one_kind_of_wait_is_caught(open_fake, monkeypatch, missing):
    monkeypatch.setattr(*MISSING_WAITS[missing])
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run_machine(open_fake, 2000)


def test_one_stream_pays_nothing(fake):
    add, stream = slow_add_kernel(fake), fake.create_stream()
    with spoc.use_stream(stream):
        x = spoc.zeros(fake, 4, "int32")
        for _ in range(10):
            add(x, spoc.to_device(fake, x), 1, 4, 0, grid=1, block=1)
        assert x.tolist() == [10] * 4
    assert (fake._context.records, stream._queue.waits) == (0, 0)


def test_reads_overlap_and_so_do_writes_to_disjoint_views(fake):
    add, first, second = slow_add_kernel(fake), fake.create_stream(), fake.create_stream()
    source, target = spoc.to_device(fake, np.arange(4, dtype=np.int32)), spoc.zeros(fake, 8, "int32")
    left, right = target.split_at(4)
    add(left, source, 10, 4, 0, grid=1, block=1, stream=first)
    add(right, source, 20, 4, 0, grid=1, block=1, stream=second)
    assert right.numpy(stream=second).tolist() == [20, 21, 22, 23]
    assert first._queue.done == 0
    assert target.tolist() == [10, 11, 12, 13, 20, 21, 22, 23]


def test_histories_and_events_stay_bounded(fake):
    add, streams = slow_add_kernel(fake), [fake.create_stream() for _ in range(3)]
    x = spoc.zeros(fake, 3000, "int32")
    for index in range(3000):
        add(x[index : index + 1], x[index : index + 1], index, 1, 0, grid=1, block=1, stream=streams[index % 3])
    assert len(x._history.accesses) <= 33
    assert fake._context.live_events < 100
    assert x.tolist() == list(range(3000))
