"""Domains of the unknown function, and the sparse matrices of linear functionals on them."""

from bayesq.domains.base import Domain, Stencil
from bayesq.domains.graph import Graph
from bayesq.domains.grid import Grid
from bayesq.domains.points import Points
from bayesq.domains.union import DisjointUnion

__all__ = ["DisjointUnion", "Domain", "Graph", "Grid", "Points", "Stencil"]
