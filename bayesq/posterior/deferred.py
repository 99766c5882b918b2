"""Dataclass fields whose values are computed when they are first read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any


class Deferred:
    """A value that ``compute`` returns on first use. It is pickled as that value."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    @cached_property
    def value(self) -> Any:
        """The result of ``compute``."""
        return self._compute()

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.value]),)


class DeferredField:
    """A field that accepts a `Deferred` and reads as its value; ``default`` is called for none."""

    def __init__(self, default: Callable[[], Any]) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = self._default() if value is None else value

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = None if instance is None else vars(instance)[self._name]
        return value.value if isinstance(value, Deferred) else value
