"""Observation models, and log likelihoods with their derivatives."""
