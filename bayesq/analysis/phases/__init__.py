"""Phase diagrams: how modes appear and vanish as a parameter changes."""

from bayesq.analysis.phases.diagram import Branch, PhaseDiagram
from bayesq.analysis.phases.sweep import phase_diagram

__all__ = ["Branch", "PhaseDiagram", "phase_diagram"]
