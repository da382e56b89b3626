import math

import pytest
from hypothesis import given, settings, strategies as st

from spoc import ArgumentError
from spoc.tuning.expressions import Expression

pytestmark = pytest.mark.untimed

VALUES = {"a": 7, "b": -3, "c": 0.5}
BINARY = ["+", "-", "*", "/", "//", "%", "<", "<=", "==", "!=", ">", "and", "or", "&", "|", "^", ">>"]


def _grow(part):
    return st.one_of(
        st.builds("({} {} {})".format, part, st.sampled_from(BINARY), part),
        st.builds("({}{})".format, st.sampled_from(["-", "+", "not "]), part),
        st.builds("{}({})".format, st.sampled_from(["abs", "int", "round", "math.ceil", "math.floor"]), part),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), part, part),
        st.builds("({} if {} else {})".format, part, part, part),
        st.builds("({} < {} <= {})".format, part, part, part),
        st.builds("({} in [{}, {}])".format, part, part, part),
        st.builds("sum([k * {} for k in range(3) if k != {}])".format, part, part),
    )


SAFE = st.recursive(st.sampled_from(list(VALUES)) | st.integers(0, 99).map(str), _grow, max_leaves=10)
TOKENS = [*BINARY, *"()[]{},.:=@~'\"\\#", *VALUES, "**", "<<", "9", "10**30", "1e308", "'s'", "range(", "list(", "sum("]
TOKENS += ["for k in", "k", "if", "else", "lambda", "None", "...", "f'{a}'", "1j", "b''", "is", "in", ":=", "__class__"]


@settings(deadline=None, max_examples=300)
@given(SAFE)
def test_it_agrees_with_python(text):
    try:
        wanted = eval(text, {"math": math, **VALUES})
    except (ArithmeticError, TypeError, ValueError):
        with pytest.raises(ArgumentError):
            Expression(text, VALUES)(VALUES)
    else:
        got = Expression(text, VALUES)(VALUES)
        assert (got, type(got)) == (wanted, type(wanted))


@settings(deadline=None, max_examples=500)
@given(st.text(max_size=20) | st.lists(st.sampled_from(TOKENS), max_size=9).map(" ".join))
def test_any_text_gives_plain_data_or_an_argument_error(text):
    try:
        value = Expression(text, VALUES)(VALUES)
    except ArgumentError:
        return
    assert isinstance(value, int | float | str | list | range)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('__import__("os")', "not allowed"),
        ("a.__class__", "not allowed"),
        ("(lambda: 1)()", "not allowed"),
        ("f'{a}'", "not allowed"),
        ("{0x" + "f" * 5000 + "}", "not allowed"),
        ("(" + "a+" * 2000 + "a).real", "not allowed|cannot be read"),
        ("9 ** 9 ** 9", "128 bits"),
        ("1 << 10 ** 20", "128 bits"),
        ("[0] * 10 ** 10", "takes numbers"),
        ("'%999999999d' % 1", "takes numbers"),
        ("sum(range(10 ** 12))", "100,000 items"),
        ("[[j for j in range(999)] for k in range(999)]", "100,000 items"),
        ("-" * 60 + "1", "50 deep"),
        ("1" + " " * 10_000, "10,000 characters"),
        ("a && b", "as in Python"),
        ("A + 1", "Did you mean 'a'"),
        ("a / (b + 3)", "a=7, b=-3"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_give_their_reason(text, reason):
    with pytest.raises(ArgumentError, match=reason):
        Expression(text, VALUES)(VALUES)


def test_text_and_layout_are_read_as_in_python():
    assert Expression("'ab' in 'abc' and\r\n len('a  b') == 4 and all(k for k in (1, 2))", ())({}) is True


def test_a_name_hides_a_constant():
    expression = Expression("a + n", ["a"], {"a": 100, "n": 2})
    assert (expression({"a": 1}), expression.names) == (3, {"a"})
