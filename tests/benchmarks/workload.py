"""The definition of a workload, and summaries of draws."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Workload:
    """One task, solved by bayesq and by a peer.

    A side ``module.name`` is the function ``prepare_name``. It takes the index of a data set and
    returns two functions. The first takes a seed and is timed. The second turns its result into a
    dict of ``estimates``, their ``errors``, and the ``work`` done: for a sampler, its minimum ESS.

    The sides agree if their estimates are within four standard errors, plus ``tolerance`` (in the
    estimates' units) where the peer solves a slightly different problem.
    """

    ours: str
    peer: str
    peer_name: str
    target: float
    tolerance: float = 0.0
    peer_packages: str | None = None  # a package that cannot share our environment
    rival: str | None = None  # another form of the peer; the faster one counts


def summarize_draws(f, *unknowns, **notes):
    """The minimum ESS of draws by (chain, draw, ...), and the means of nine nodes and unknowns."""
    from arviz_stats.base import array_stats  # a peer's own environment may lack it

    series = np.concatenate(
        [np.moveaxis(np.asarray(f), 2, 0), np.reshape(unknowns, (-1, *f.shape[:2]))]
    )
    ess = array_stats.ess(series, method="bulk")
    selected = np.r_[np.linspace(0, f.shape[2] - 1, 9).astype(int), f.shape[2] : len(series)]
    return {
        "work": ess.min(),
        "estimates": series[selected].mean(axis=(1, 2)),
        "errors": series[selected].std(axis=(1, 2)) / np.sqrt(ess[selected]),
        **notes,
    }


def summarize_independent_draws(draws):
    """The same for independent draws, as rows; the work is one call."""
    selected = np.asarray(draws)[:, np.linspace(0, draws.shape[1] - 1, 9).astype(int)]
    sd, count = selected.std(axis=0), len(selected)
    errors = np.append(sd / np.sqrt(count), sd / np.sqrt(2 * count))
    return {"work": 1, "estimates": np.append(selected.mean(axis=0), sd), "errors": errors}
