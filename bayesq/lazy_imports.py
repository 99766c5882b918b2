"""Libraries that a closed-form problem does not need, imported on first attribute access."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

__all__ = ["array_stats", "arviz_stats", "pm", "qmc", "stats"]


class LazyImport:
    """A proxy for the object at ``path``, written ``"module:"`` or ``"module:attribute"``."""

    def __init__(self, path: str) -> None:
        """Record the path without importing it."""
        self.__path = path

    def __getattr__(self, name: str) -> Any:
        """Import the object and return its attribute."""
        return getattr(resolve_name(self.__path), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the path alone."""
        return LazyImport, (self.__path,)


if TYPE_CHECKING:
    import arviz_stats
    import pymc as pm
    from arviz_stats.base import array_stats
    from scipy import stats
    from scipy.stats import qmc
else:
    array_stats = LazyImport("arviz_stats.base:array_stats")
    arviz_stats = LazyImport("arviz_stats:")
    pm = LazyImport("pymc:")
    qmc = LazyImport("scipy.stats.qmc:")
    stats = LazyImport("scipy.stats:")
