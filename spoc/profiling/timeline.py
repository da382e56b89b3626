"""Joins commands to the calls that launched them, and to the spans around those."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spoc.profiling.batch import RECORDED_TRACK, Floats, Track, groups
from spoc.profiling.profile import Timeline

_LATEST_NS = 2.0**61


def _whole(values: Floats) -> NDArray[np.int64]:
    return np.rint(np.minimum(values, _LATEST_NS)).astype(np.int64)


def _end_to_end(starts: Floats, durations: Floats) -> Floats:
    """Delays each one just enough to follow the one before."""
    before = np.cumsum(durations) - durations
    return before + np.maximum.accumulate(starts - before)


def build_timeline(slices: Floats, calls: Floats, tracks: Sequence[Track], began_ns: int) -> Timeline:
    row, track, start, duration, call_id = slices.T
    # A runtime's call and the driver's inside it can share an id. The outer one starts first.
    calls = np.concatenate([calls[np.lexsort((calls[:, 2], calls[:, 0]))], [[np.inf, -1, 0, 0]]])
    call = calls[np.searchsorted(calls[:, 0], call_id)]
    is_launched = (call[:, 0] == call_id) & (call_id != 0)
    start, duration = np.rint(np.maximum(start - began_ns, 0)), np.rint(np.minimum(duration, _LATEST_NS))
    for at, positions in groups(track):
        # These cannot overlap, but only a driver's own trace is exact enough to show that.
        if tracks[at] == RECORDED_TRACK or (call_id[positions] < 0).all():
            start[positions] = _end_to_end(start[positions], duration[positions])

    used = np.unique(np.concatenate([track, call[is_launched, 1]])).astype(np.intp).tolist()
    used.sort(key=lambda at: (tracks[at].device, tracks[at] == RECORDED_TRACK, tracks[at].number))
    place = np.full(len(tracks) + 1, -1, np.int64)
    place[used] = range(len(used))
    order = np.lexsort((-duration, start))
    return Timeline(
        tracks=tuple(tracks[at]._replace(title=tracks[at].title or f"Thread {tracks[at].number}") for at in used),
        row=_whole(row[order]),
        track=place[_whole(track[order])],
        start_ns=_whole(start[order]),
        duration_ns=_whole(duration[order]),
        launch_track=np.where(is_launched, place[_whole(call[:, 1])], -1)[order],
        launch_ns=_whole(np.maximum(call[:, 2] - began_ns, 0) * is_launched)[order],
        launch_duration_ns=_whole(call[:, 3] * is_launched)[order],
    )


def work_in_spans(timeline: Timeline, is_span: NDArray[np.bool_]) -> dict[int, tuple[str, float]]:
    """For each span's row: the device, if it used just one, and the milliseconds of what it launched.

    A thread with no spans of its own counts as a helper of all others, as PyTorch's for the backward pass is.
    """
    spans = np.flatnonzero(is_span[timeline.row])
    launched = np.flatnonzero(timeline.launch_track >= 0)
    launched = launched[np.argsort(timeline.launch_ns[launched], kind="stable")]
    owners = np.where(
        np.isin(timeline.launch_track[launched], timeline.track[spans]), timeline.launch_track[launched], -1
    )
    spans_of = {track: spans[positions] for track, positions in groups(timeline.track[spans])} | {-1: spans}
    devices, device_at = np.unique([track.device for track in timeline.tracks], return_inverse=True)

    totals = np.zeros((len(devices), len(is_span)))
    for owner, positions in groups(owners):
        around = spans_of[owner]
        owned = launched[positions]
        begins = timeline.start_ns[around]
        for device, on_device in groups(device_at[timeline.track[owned]]):
            times, durations = timeline.launch_ns[owned[on_device]], timeline.duration_ns[owned[on_device]]
            running = np.concatenate([[0], np.cumsum(durations)])
            inside = running[np.searchsorted(times, begins + timeline.duration_ns[around])]
            inside -= running[np.searchsorted(times, begins)]
            totals[device] += np.bincount(timeline.row[around], inside / 1e6, len(is_span))
    work = {}
    for row in np.flatnonzero(is_span).tolist():
        used = devices[totals[:, row] > 0]
        work[row] = str(used[0]) if len(used) == 1 else "", float(totals[:, row].sum())
    return work
