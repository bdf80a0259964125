"""Remembering plans within a number of bytes, since one may hold ten blocks or a million."""

import threading
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import lru_cache, wraps
from random import Random
from types import NoneType
from typing import Any, NamedTuple, TypeVar, cast

Planner = TypeVar("Planner", bound=Callable[..., Any])

_ENTRY_BYTES = 4096  # for the Python objects round the tables
_PLAIN_TYPES = frozenset([int, bool, float, str, NoneType])


class PlanUsage(NamedTuple):
    entries: int
    bytes: int
    misses: int
    evictions: int
    max_bytes: int


class _Entry(NamedTuple):
    planner: Callable[..., Any]
    plans: dict[Any, Any]
    key: Any
    size: int


class PlanCache:
    """A decorator. The functions share `limit`, and past it plans are forgotten at random.

    A sweep returns to each plan only after all the others. So forgetting the oldest would lose
    every plan just before it is needed, whereas chance keeps a share of them.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._entries: list[_Entry] = []
        self._counted: list[Any] = []
        self._bytes = self._misses = self._evictions = 0
        self._chance, self._lock = Random(0), threading.RLock()

    def __call__(self, planner: Planner) -> Planner:
        plans: dict[Any, Any] = {}

        @wraps(planner)
        def cached(*arguments: Any) -> Any:
            plan = plans.get(arguments, plans)
            if plan is plans:
                plan = planner(*arguments)
                self._add(
                    _Entry(cached, plans, arguments, _ENTRY_BYTES + bytes_of((arguments, plan))),
                    plan,
                )
            return plan

        return cast(Planner, cached)

    def latest(self, count: int) -> Callable[[Planner], Planner]:
        """For small plans, which are not worth weighing: keeps those that were used last."""

        def decorate(planner: Planner) -> Planner:
            self._counted.append(cached := lru_cache(count)(planner))
            return cast(Planner, cached)

        return decorate

    def usage(self) -> PlanUsage:
        counted = [function.cache_info() for function in self._counted]
        entries = len(self._entries) + sum(info.currsize for info in counted)
        return PlanUsage(entries, self._bytes, self._misses, self._evictions, self.limit)

    def forget(self, *planners: Callable[..., Any]) -> None:
        """The plans of just these."""
        with self._lock:
            for position in reversed(range(len(self._entries))):
                if self._entries[position].planner in planners:
                    self._drop(position)

    def clear(self) -> None:
        with self._lock:
            while self._entries:
                self._drop(-1)
        for function in self._counted:
            function.cache_clear()

    def _add(self, entry: _Entry, plan: Any) -> None:
        with self._lock:
            self._misses += 1
            if entry.size > self.limit or entry.key in entry.plans:
                return
            while self._bytes + entry.size > self.limit:
                self._drop(self._chance.randrange(len(self._entries)))
                self._evictions += 1
            entry.plans[entry.key] = plan
            self._entries.append(entry)
            self._bytes += entry.size

    def _drop(self, position: int) -> None:
        entries = self._entries
        entries[position], entries[-1] = entries[-1], entries[position]
        entry = entries.pop()
        self._bytes -= entry.size
        del entry.plans[entry.key]


def bytes_of(value: Any) -> int:
    """Of the arrays in it. What several plans share counts for each."""
    total, waiting = 0, [value]
    while waiting:
        value = waiting.pop()
        if type(value) in _PLAIN_TYPES:
            continue
        if (size := getattr(value, "nbytes", None)) is not None:
            total += size
        elif isinstance(value, tuple | list):
            waiting += value
        elif is_dataclass(value):
            waiting += (getattr(value, field.name) for field in fields(value))
    return total


planned = PlanCache(1 << 29)
