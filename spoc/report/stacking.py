"""Arranges the slices of one track that overlap in time."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def stack(starts: Ints, ends: Ints, *, may_nest: bool) -> tuple[Ints, Ints]:
    """Each slice's lane, and its depth there. They come by start, the longer first.

    A viewer drops a slice that straddles another's end, so such a one goes to a further lane.
    """
    lanes, depths = np.zeros((2, len(starts)), np.int64)
    if (starts[1:] >= ends[:-1]).all():
        return lanes, depths
    open_ends: list[list[int]] = []
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        for lane, around in enumerate(open_ends):
            while around and around[-1] <= start:
                around.pop()
            if not around or (may_nest and end <= around[-1]):
                lanes[at], depths[at] = lane, len(around)
                around.append(end)
                break
        else:
            lanes[at] = len(open_ends)
            open_ends.append([end])
    return lanes, depths
