"""Posterior and predictive distributions, and their export to ArviZ."""
