"""Puts a device's commands on the host's clock, without ever waiting for the device to do so."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spoc.abilities import QUEUED_TIME, has_ability
from spoc.device import Device
from spoc.profiling.batch import Floats
from spoc.protocol import EVENT, EVENT_PAIR
from spoc.timing.timers import SparePairs


class DeviceClock:
    """Counts the device's time from its first command, and keeps the offset from that to the host's.

    The offset moves only as far as causality demands, which is enough to follow drift: no command starts
    before its launch, or ends after it was seen to be done.
    """

    def __init__(self, device: Device) -> None:
        self._spare = device._part(SparePairs)
        self._offset_ns = -math.inf
        self._zero_ns: int | None = None
        self._anchor: tuple[EVENT_PAIR, EVENT, float] | None = None

    def since_zero(self, stamps_ns: NDArray[np.uint64]) -> Floats:
        """For timestamps, which can be too large for a float."""
        self._zero_ns = int(stamps_ns[0]) if self._zero_ns is None else self._zero_ns
        return (stamps_ns - np.uint64(self._zero_ns)).view(np.int64).astype(np.float64)

    def since_anchor(self, first_pair: EVENT_PAIR, starts: Sequence[EVENT]) -> Floats:
        """For events, which tell only the time between two. It keeps the first pair, as the next anchor.

        The anchor moves on because drivers give that time in single precision.
        """
        first = starts[0]
        first_ns = 0.0
        if self._anchor:
            pair, event, anchor_ns = self._anchor
            first_ns = anchor_ns + first.ms_since(event) * 1e6
            self._spare.give_back(pair)
        first_ns = first_ns if math.isfinite(first_ns) else 0.0
        self._anchor = first_pair, first, first_ns
        return np.array([first_ns, *[first_ns + start.ms_since(first) * 1e6 for start in starts[1:]]])

    def on_host(self, timings: Sequence[Any], starts: Floats, durations: Floats, host: NDArray[np.int64]) -> Floats:
        """`host` has two rows: when each command's call began, and when it returned."""
        called, returned = host
        quickest = int((returned - called).argmin())
        if has_ability(timing := timings[quickest], QUEUED_TIME) and self._zero_ns is not None:
            queued = timing.queued_ns() - self._zero_ns  # which lies within that call
            self._offset_ns = min(
                max(self._offset_ns, int(called[quickest]) - queued), int(returned[quickest]) - queued
            )
        latest = time.perf_counter_ns() - float((starts + durations).max())
        self._offset_ns = max(min(self._offset_ns, latest), float((called - starts).max()))
        return starts + self._offset_ns
