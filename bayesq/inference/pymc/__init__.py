"""Problems and concepts as ordinary PyMC models."""

from bayesq.inference.pymc.building import Field, to_pymc

__all__ = ["Field", "to_pymc"]
