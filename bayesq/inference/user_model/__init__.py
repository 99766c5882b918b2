"""Inference on any PyMC model: the problems that `from_pymc` returns."""
