"""Reads a record's fields, with a default for what is missing or wrong, since a log may be edited or minimal."""

from typing import Any

from phalanx.events.log import Record

LATEST_TIME = 1e11
_NUMBERS = (float, int)


def number(record: Record, key: str, default: float = 0.0) -> float:
    """Returns a number that is at least zero, and small enough that sums and products stay finite."""
    value: Any = record.get(key)
    return value if type(value) in _NUMBERS and 0 <= value < 1e30 else default


def positive(record: Record, key: str) -> float | None:
    """Returns a number that is safe to divide by, or None."""
    value = number(record, key)
    return value if value > 1e-30 else None


def integer(record: Record, key: str) -> int | None:
    value = number(record, key, -1)
    return int(value) if 0 <= value < 1e18 else None


def timestamp(record: Record) -> float | None:
    value: Any = record.get("time")
    return value if type(value) in _NUMBERS and 0 <= value < LATEST_TIME else None


def text(record: Record, key: str) -> str:
    value = record.get(key)
    return "" if value is None else str(value)


def mapping(record: Record, key: str) -> Record:
    value = record.get(key)
    return value if isinstance(value, dict) else {}


def mappings(record: Record, key: str) -> list[Record]:
    values = record.get(key)
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def numbers(record: Record, key: str) -> list[float]:
    values = record.get(key)
    return [number({key: value}, key) for value in values] if isinstance(values, list) else []
