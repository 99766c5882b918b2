"""Comparing sampled beliefs with known answers, within their own Monte Carlo error."""

import numpy as np
from arviz_stats.base import array_stats


def compute_standard_error(draws):
    """Of the mean over (chain, draw), for each entry."""
    return array_stats.mcse(np.asarray(draws, float), chain_axis=0, draw_axis=1, method="mean")


def assert_mean(draws, expected, expected_error=0.0):
    gap = np.abs(np.mean(np.asarray(draws), axis=(0, 1)) - expected)
    allowed = 4 * np.hypot(compute_standard_error(draws), expected_error)
    assert (gap <= allowed).all(), f"off by {gap}, where {allowed} is allowed"


def assert_evidence(belief, expected):
    assert belief.log_evidence_se < 0.1
    assert abs(belief.log_evidence - expected) <= 4 * belief.log_evidence_se + 1e-6
