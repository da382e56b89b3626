"""A Hypothesis state machine: any program over several streams must match NumPy, run in order."""

from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from numpy.typing import NDArray

from spoc.device import Device
from spoc.memory import Buffer, MemoryKind, release_cached_memory, to_device, zeros
from spoc.memory.raw import may_overlap
from spoc.protocol import Feature
from spoc.testing.delay import slow_add_kernel

_LENGTH = 8
_MAX_BUFFERS = 3
_choices = st.integers(0, 11)
_ranges = st.one_of(st.just((0, 0, _LENGTH)), st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 4)))


class StreamMachine(RuleBasedStateMachine):
    """Runs random allocations, copies and launches over several streams, and compares them with NumPy.

    `open_device` gives an unused Device each time, so that the first use of a second stream is tested too.
    """

    def __init__(self, open_device: Callable[[], Device], slow_steps: int) -> None:
        super().__init__()
        self._device = open_device()
        self._slow_steps = slow_steps
        self._streams = [self._device.default_stream, *(self._device.create_stream() for _ in range(3))]
        self._add = slow_add_kernel(self._device)
        self._pairs: list[tuple[Buffer, NDArray[Any]]] = []
        self._fresh = 0

    def _stream(self, choice: int) -> Any:
        return self._streams[choice % len(self._streams)]

    def _view(self, choice: int, start: int, count: int) -> tuple[Buffer, NDArray[Any]]:
        buffer, model = self._pairs[choice % len(self._pairs)]
        return buffer[start : start + count], model[start : start + count]

    def _new_values(self, count: int) -> NDArray[Any]:
        self._fresh += 1000
        return np.arange(self._fresh, self._fresh + count, dtype=np.int32)

    @initialize()
    def begin(self) -> None:
        for _ in range(2):
            self.allocate(0, "device", is_zero=False)

    @precondition(lambda self: len(self._pairs) < _MAX_BUFFERS)
    @rule(stream=_choices, kind=st.sampled_from(["device", "device", "pinned"]), is_zero=st.booleans())
    def allocate(self, stream: int, kind: str, is_zero: bool) -> None:
        kind = kind if Feature.PINNED_MEMORY in self._device.info.features else "device"
        if is_zero:
            buffer = zeros(self._device, _LENGTH, "int32", kind=kind, stream=self._stream(stream))
            self._pairs.append((buffer, np.zeros(_LENGTH, np.int32)))
        else:
            model = self._new_values(_LENGTH)
            self._pairs.append((to_device(self._device, model, kind=kind, stream=self._stream(stream)), model))

    @precondition(lambda self: len(self._pairs) > 1)
    @rule(choice=_choices, to_the_driver=st.booleans())
    def free(self, choice: int, to_the_driver: bool) -> None:
        del self._pairs[choice % len(self._pairs)]
        if to_the_driver:
            release_cached_memory(self._device)

    @rule(choice=_choices, ranges=_ranges, stream=_choices)
    def upload(self, choice: int, ranges: tuple[int, int, int], stream: int) -> None:
        buffer, model = self._view(choice, ranges[0], ranges[2])
        model[:] = values = self._new_values(len(model))
        buffer.copy_from(values, stream=self._stream(stream))
        values[:] = -1

    @rule(into=_choices, source=_choices, ranges=_ranges, stream=_choices)
    def copy(self, into: int, source: int, ranges: tuple[int, int, int], stream: int) -> None:
        to, to_model = self._view(into, ranges[0], ranges[2])
        origin, origin_model = self._view(source, *ranges[1:])
        to.copy_from(origin, stream=self._stream(stream))
        to_model[:] = origin_model

    @rule(into=_choices, source=_choices, ranges=_ranges, stream=_choices, is_slow=st.booleans())
    def launch(self, into: int, source: int, ranges: tuple[int, int, int], stream: int, is_slow: bool) -> None:
        to, to_model = self._view(into, ranges[0], ranges[2])
        origin, origin_model = self._view(source, *ranges[1:])
        if MemoryKind.PINNED in (to.kind, origin.kind) or (may_overlap(to, origin) and ranges[0] != ranges[1]):
            return
        steps = self._slow_steps * is_slow
        self._add(to, origin.read_only(), 1, len(to), steps, grid=1, block=1, stream=self._stream(stream))
        to_model[:] = origin_model + 1

    @rule(choice=_choices, ranges=_ranges, stream=_choices)
    def check(self, choice: int, ranges: tuple[int, int, int], stream: int) -> None:
        buffer, model = self._view(choice, ranges[0], ranges[2])
        np.testing.assert_array_equal(buffer.numpy(stream=self._stream(stream)), model)

    def teardown(self) -> None:
        try:
            self._device.synchronize()
            for buffer, model in self._pairs:
                np.testing.assert_array_equal(buffer.numpy(), model)
        finally:
            self._pairs.clear()
            release_cached_memory(self._device)
