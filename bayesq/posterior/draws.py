"""Joint draws of the state, the mixture component and the hyperparameters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bayesq.errors import SizeLimitError
from bayesq.validation import Floats, Indices

MAX_DRAW_ELEMENTS = 500_000_000  # draws × entries in one result: 4 GB


@dataclass(frozen=True, eq=False)
class Draws:
    """One row per draw, with the chains concatenated.

    Attributes
    ----------
    x
        The state vector, or the values of a functional of it.
    component_indices
        The mixture component of each draw.
    hyperparameters
        By name. A fixed hyperparameter has one row, which broadcasts.
    """

    x: Floats
    component_indices: Indices
    hyperparameters: dict[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.x)

    def select_rows(self, index: Any) -> Self:
        """The draws at ``index``."""
        unknowns = {
            name: v if len(v) == 1 else v[index] for name, v in self.hyperparameters.items()
        }
        return type(self)(self.x[index], self.component_indices[index], unknowns)

    @classmethod
    def concatenate_blocks(cls, blocks: Sequence[Self]) -> Self:
        """Concatenate blocks of draws."""
        if len(blocks) == 1:
            return blocks[0]
        return cls(
            np.concatenate([block.x for block in blocks]),
            np.concatenate([block.component_indices for block in blocks]),
            {
                name: np.concatenate([block.broadcast_hyperparameter(name) for block in blocks])
                for name in blocks[0].hyperparameters
            },
        )

    @classmethod
    def collect_blocks(cls, blocks: Iterable[Self], draw_count: int) -> Self:
        """As `concatenate_blocks`, holding only one block's ``x`` at a time."""
        x: Floats = np.empty(0)
        metadata, end = [], 0
        for block in blocks:
            # Column-major, which is the order that the factorizations produce.
            x = x if end else np.empty((block.x.shape[1], draw_count)).T
            x[end : (end := end + len(block))] = block.x
            metadata.append(replace(block, x=np.empty((len(block), 0))))
        return replace(cls.concatenate_blocks(metadata), x=x)

    def broadcast_hyperparameter(self, name: str) -> Floats:
        """A hyperparameter, with one row per draw."""
        values = self.hyperparameters[name]
        return np.broadcast_to(values, (len(self), *values.shape[1:]))


def check_draws_size(draw_count: int, entry_count: int) -> None:
    """Raise if the array of draws would exceed `MAX_DRAW_ELEMENTS`."""
    if draw_count * entry_count > MAX_DRAW_ELEMENTS:
        raise SizeLimitError(
            f"{draw_count:,} draws of {entry_count:,} numbers each exceed the limit of "
            f"{MAX_DRAW_ELEMENTS:,}. Ask for fewer draws, a coarser grid, or a narrower question."
        )
