"""The typed reader takes what fits, converts nothing else, and names the place of a fault."""

import math

import attrs
import pytest

from spoc import Trial, TrialStatus
from spoc.profiling.batch import Track
from spoc.schema import SchemaError, read

pytestmark = pytest.mark.untimed

GOOD = {"params": {"A": [1]}, "status": "ok", "time_ms": 2, "samples_ms": [1, 2.5], "runs": 3.0, "score": -1e200}


def test_records_are_built_from_their_annotations():
    (trial,) = read(tuple[Trial, ...], [GOOD | {"from a later release": 1}], "trials")
    assert trial == Trial({"A": [1]}, TrialStatus.OK, 2.0, "", (1.0, 2.5), 3, -1e200)
    assert [type(value) for value in attrs.astuple(trial)[1:3]] == [TrialStatus, float]
    assert read(Track, {"device": "d", "number": 1, "title": "t"}, "") == Track("d", 1, "t")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time_ms": "2"}, "trials[0].time_ms must be a number, not '2'"),
        ({"time_ms": True}, "trials[0].time_ms must be a number, not True"),
        ({"time_ms": -1}, "trials[0].time_ms cannot be -1"),
        ({"runs": 1.5}, "trials[0].runs must be a whole number, not 1.5"),
        ({"score": math.inf}, "trials[0].score cannot be inf"),
        ({"samples_ms": "12"}, "trials[0].samples_ms must be a list, not '12'"),
        ({"samples_ms": [1, math.nan]}, "trials[0].samples_ms[1] cannot be nan"),
        ({"message": 5}, "trials[0].message must be text in quotes, not 5"),
        ({"status": "a @ b"}, "trials[0].status cannot be 'a @ b'"),
        ({"status": []}, "trials[0].status cannot be []"),
        ({"params": [["A", 1]]}, "trials[0].params must be a table, not [['A', 1]]"),
    ],
)
def test_a_wrong_value_is_named(change, message):
    with pytest.raises(SchemaError) as raised:
        read(tuple[Trial, ...], [GOOD | change], "trials")
    assert str(raised.value) == message


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (Trial, {"params": {}}, "x.status is missing"),
        (Trial, [], "x must be a table"),
        (Track, ["d", 1, "t"], "x must be a table"),
        (tuple[float, float], [1, 2, 3], "x cannot be"),
    ],
)
def test_a_wrong_shape_is_named(kind, value, message):
    with pytest.raises(SchemaError, match=message):
        read(kind, value, "x")
