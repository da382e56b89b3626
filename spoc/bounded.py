"""Keeps a dict from growing without end. It stays a plain dict, since launches read some of these."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def put_bounded(table: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """Stores the value, and drops the oldest entry if the table is full. Writers must hold a lock."""
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
    return value
