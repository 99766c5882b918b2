"""Inference algorithms, and the entry points that select among them."""
