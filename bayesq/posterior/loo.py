"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (PSIS), through ArviZ.

Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC".
"""

import numpy as np
import xarray as xr
from scipy.special import log_softmax

from bayesq.errors import NotApplicableError
from bayesq.lazy_imports import arviz_stats

_MIN_DRAWS = 25  # ArviZ fits the largest fifth of the weights, and needs five of them
_TIE_TOLERANCE = 1e-9  # of log weights; smaller differences are rounding errors


def compute_psis_loo(idata: xr.DataTree) -> arviz_stats.utils.ELPDData:
    """ArviZ's ``loo``, extended to observations whose largest importance weights are equal.

    Such weights, as for a zero exposure, are bounded. They need no smoothing, and ArviZ cannot
    fit a tail to them. Their Pareto k is reported as zero.
    """
    if "log_likelihood" not in idata.children:
        raise NotApplicableError("Leave-one-out needs data with noise, and this belief has none.")
    (terms,) = idata["log_likelihood"].data_vars.values()
    rows = terms.to_numpy().reshape(-1, terms.shape[-1])
    if len(rows) < _MIN_DRAWS:
        raise NotApplicableError(
            f"Leave-one-out needs at least {_MIN_DRAWS} draws, and this belief has {len(rows)}. "
            "Use bq.sample or bq.laplace, with more draws."
        )
    tail_length = int(np.sqrt(len(rows)))  # at most that of ArviZ
    tail = np.partition(rows, tail_length - 1, axis=0)[:tail_length]
    if not (is_bounded := np.ptp(tail, axis=0) < _TIE_TOLERANCE).any():
        return arviz_stats.loo(idata, pointwise=True)
    log_weights = terms.copy(data=log_softmax(-rows, axis=0).reshape(terms.shape))
    pareto_k = xr.zeros_like(terms.isel(chain=0, draw=0, drop=True))
    if not is_bounded.all():
        smoothed, shapes = terms[..., ~is_bounded].azstats.psislw(dim=["chain", "draw"])
        log_weights.values[..., ~is_bounded] = smoothed.transpose(*terms.dims).to_numpy()
        pareto_k.values[~is_bounded] = shapes.to_numpy()
    options = {"log_weights": log_weights, "pareto_k": pareto_k, "reff": 1.0}
    return arviz_stats.loo(idata, pointwise=True, **options)
