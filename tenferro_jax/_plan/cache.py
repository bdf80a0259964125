"""Remembering plans within a number of bytes, since one may hold ten blocks or a million."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache, wraps
from types import NoneType
from typing import Any, ParamSpec, TypeVar, cast

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ENTRY_BYTES = 2048  # for the Python objects round the tables
_PLAIN_TYPES = frozenset([int, bool, float, str, NoneType])


class PlanCache:
    """A decorator. The functions share `limit`, and past it all their plans are forgotten.

    A sweep returns to each plan only after all the others, so forgetting just the oldest would
    save no more planning.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._functions: list[Any] = []

    def __call__(self, plan: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @cache
        @wraps(plan)
        def counted(*arguments: Any) -> Result:
            result = cast(Any, plan)(*arguments)
            size = _ENTRY_BYTES + _bytes_of((arguments, result))
            if self.used + size > self.limit:
                self.clear()
            self.used += size
            return result

        self._functions.append(counted)
        return cast(Any, counted)

    def clear(self) -> None:
        self.used = 0
        for function in self._functions:
            function.cache_clear()


def _bytes_of(value: Any) -> int:
    """Of the arrays in it. What several plans share counts for each."""
    total, waiting = 0, [value]
    while waiting:
        value = waiting.pop()
        if type(value) in _PLAIN_TYPES:
            continue
        if isinstance(value, tuple | list):
            waiting += value
        elif (size := getattr(value, "nbytes", None)) is not None:
            total += size
        elif is_dataclass(value):
            waiting += (getattr(value, field.name) for field in fields(value))
    return total


planned = PlanCache(1 << 30)
