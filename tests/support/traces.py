"""Reads a Chrome trace as a viewer would, and checks what viewers demand."""

import gzip
import json
from collections import defaultdict

import pytest

from spoc.text import one_line

# The clocks are joined to within a launch's length.
SLACK_US = 20


class Trace:
    def __init__(self, path):
        self.data = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        events = self.data["traceEvents"]
        self.slices = [event for event in events if event["ph"] == "X"]
        self.titles = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
        self.tracks = defaultdict(list)
        for event in self.slices:
            self.tracks[event["pid"], event["tid"]].append(event)
        assert set(self.tracks) == set(self.titles)
        for track in self.tracks.values():
            _assert_nested(track)
        starts, ends = ({e["id"]: self._around(e) for e in events if e["ph"] == phase} for phase in "sf")
        assert starts.keys() == ends.keys()
        self.arrows = [(starts[number], ends[number]) for number in starts]

    def _around(self, end):
        return [s for s in self.tracks[end["pid"], end["tid"]] if s["ts"] <= end["ts"] <= s["ts"] + s["dur"]][-1]

    def named(self, name):
        return [event for event in self.slices if event["name"] == name]

    def title_of(self, event):
        return self.titles[event["pid"], event["tid"]]

    def assert_matches(self, rows):
        assert {(e["cat"], e["name"]) for e in self.slices if e["cat"] != "launch"} == {
            (r.kind, one_line(r.name)) for r in rows
        }
        for row in rows:
            durations = [event["dur"] for event in self.named(one_line(row.name)) if event["cat"] == row.kind]
            assert len(durations) == row.calls
            assert sum(durations) / 1000 == pytest.approx(row.total_ms, abs=1e-6 * row.calls)


def _assert_nested(track):
    ends = []
    for event in track:
        start, end = round(event["ts"] * 1000), round(event["ts"] * 1000) + round(event["dur"] * 1000)
        ends = [later for later in ends if later > start]
        assert not ends or end <= ends[-1], event
        ends.append(end)
