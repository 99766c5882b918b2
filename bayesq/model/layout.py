"""The state vector: the function, then its named parts, coefficients and noisy readings."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple


class StateBlock(NamedTuple):
    """One block of the state vector."""

    kind: str  # "function", "part", "coefficient", "noise" or "extension"
    name: Hashable


type Layout = dict[StateBlock, slice]

FUNCTION = StateBlock("function", "f")


def build_layout(sizes: Iterable[tuple[StateBlock, int]]) -> Layout:
    """Blocks one after the other, each once."""
    layout: Layout = {}
    end = 0
    for block, size in sizes:
        if block not in layout:
            layout[block] = slice(end, end := end + size)
    return layout


def list_block_sizes(layout: Layout) -> list[tuple[StateBlock, int]]:
    """Each block with its length."""
    return [(block, entries.stop - entries.start) for block, entries in layout.items()]


def get_state_size(layout: Layout) -> int:
    """The length of the state vector."""
    return max(entries.stop for entries in layout.values())


def list_block_names(layout: Layout, kind: str) -> list[Hashable]:
    """The names of all blocks of one kind."""
    return [block.name for block in layout if block.kind == kind]
