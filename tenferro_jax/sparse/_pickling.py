"""What the pickles of block tensors, structures and legs share.

They name only public classes, and hold plain values. Releases before the format had a version
stored an object's attributes as they were, caches included, under the same names.
"""

from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_VERSION = 1


def public(cls: Class) -> Class:
    cls.__module__ = "tenferro_jax.sparse"
    return cls


def state_of(**fields: Any) -> dict[str, Any]:
    return {"version": _VERSION, **fields}


def fields_of(state: dict[str, Any], *names: str) -> list[Any]:
    """None for one that it lacks."""
    if (version := state.get("version", 0)) > _VERSION:
        raise ValueError(
            f"the pickle has format {version}, and this tenferro-jax reads up to {_VERSION}. "
            "Upgrade tenferro-jax."
        )
    return [state.get(name) for name in names]
