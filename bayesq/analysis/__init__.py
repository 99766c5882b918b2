"""Analyses of a whole problem: method comparisons, experimental design and phase diagrams."""
