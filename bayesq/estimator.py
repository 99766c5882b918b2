"""The scikit-learn interface: a regressor that states a `Problem` or a `Regression`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.gaussian_process import kernels
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bayesq.analysis.kernels import has_kernel
from bayesq.domains import Domain, Grid, Points
from bayesq.inference.full_posterior import sample
from bayesq.inference.map_estimate import find_map
from bayesq.lazy_imports import pm
from bayesq.model.layout import FUNCTION
from bayesq.posterior.belief import Belief
from bayesq.regression import Regression, Response
from bayesq.regression.columns import read_table
from bayesq.specification import Problem, Question, Statement, kernel, linear, unknown, value
from bayesq.validation import Floats, as_count, as_number, as_positive, require_type

MAX_INDUCING_POINTS = 1_000  # distinct rows up to which the default prior is solved exactly
_MAX_TUNING_ROWS = 400  # each evaluation of the marginal likelihood is cubic in them
_NODE_COUNTS = {1: 2_001, 2: 121, 3: 25}  # along each axis; about 15,000 nodes on two and three
_BATCH_SIZE = 1_000  # rows of one question, whose covariance is dense under a kernel
_LOG_PRIOR_SD = 3.0  # of the default prior's variances and lengths: a factor of 20 either way
_RESPONSE = "_response"  # the column that holds y


class ConceptRegressor(RegressorMixin, BaseEstimator):
    """Bayesian regression under any prior knowledge that bayesq can state.

    Parameters
    ----------
    prior : statement, or dict with ``formula``, optional
        By default a Gaussian process on the standardised features: a level, a linear trend and a
        Matérn 5/2 process. Their variances and a length for each feature are set to the mode of
        their posterior. Past 1,000 distinct rows, 1,000 of them are inducing points.
    formula : str, optional
        The right side of a `Regression`'s formula, on the columns of the table ``X``. Then
        ``prior`` and ``domain`` are its ``priors`` and ``domains``.
    family : str
        With ``formula``, the distribution of ``y``.
    domain : Grid or Points, optional
        Where the rows of ``X`` lie, for a ``prior`` of your own. By default a `kernel` lives on
        the rows themselves, and other concepts on a grid of one to three axes that reaches half
        the data's range beyond them on each side. Farther rows are extrapolated by the concept.
    noise : float or unknown, optional
        The sd of the errors in ``y``. By default it is learned.
    random_state : int, RandomState or None
        Seeds the sampler, and the choice of rows from large data.

    Attributes
    ----------
    belief_ : Belief
        The posterior. Under the default prior it concerns standardised ``X``.
    noise_ : float
        None for a ``formula`` whose family has no parameter of that name.
    kernel_ : scikit-learn kernel
        The covariance that the default prior chose, for standardised ``X`` and ``y``.

    Examples
    --------
    >>> X = np.linspace(0, 3, 20)[:, None]
    >>> model = bq.ConceptRegressor(bq.smooth(order=2, sd=1), noise=0.01).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[1.5]]).round(2)
    array([1.])
    """

    belief_: Belief

    def __init__(
        self,
        prior: Statement | Mapping[str, Any] | None = None,
        *,
        formula: str | None = None,
        family: str = "gaussian",
        domain: Domain | Mapping[str, Domain] | None = None,
        noise: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.prior = prior
        self.formula = formula
        self.family = family
        self.domain = domain
        self.noise = noise
        self.random_state = random_state

    def __sklearn_clone__(self) -> Self:
        """An unfitted estimator. A deep copy of each parameter would split a shared unknown."""
        cloned = super().__sklearn_clone__()
        shared = {name: getattr(self, name) for name in ("prior", "domain", "noise")}
        return cloned.set_params(**shared)

    def fit(self, X: Any, y: Any) -> Self:
        """Condition the prior on the readings ``y`` at the rows of ``X``."""
        seed = _draw_seed(self.random_state)
        self._build_question: Callable[[Any], Question]
        if self.formula is not None:
            self._fit_formula(X, y, seed)
            return self
        if self.family != "gaussian":
            raise ValueError(f"family={self.family!r} needs a formula, such as 's(x) + z'.")
        X, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        if self.prior is not None:
            self._fit_statement(X, y.astype(float), seed)
        elif self.domain is not None:
            raise ValueError("A domain needs a prior to go with it, such as bq.matern(1, 2).")
        else:
            self._fit_default(X, y.astype(float), seed)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The posterior mean at the rows of ``X``, and on request its sd, without the noise."""
        rows, means, sds = self._validate_rows(X), [], []
        for start in range(0, len(rows), _BATCH_SIZE):
            question = self._build_question(rows[start : start + _BATCH_SIZE])
            means.append(self._predictor.mean(question).to_numpy())
            sds.append(self._predictor.sd(question).to_numpy() if return_std else np.empty(0))
        return (np.concatenate(means), np.concatenate(sds)) if return_std else np.concatenate(means)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Floats:
        """Posterior functions at the rows of ``X``, in the shape ``(len(X), n_samples)``."""
        rows, count = self._validate_rows(X), as_count(n_samples, "n_samples")
        functional = self._predictor.build_functional(self._build_question(rows))
        rng = np.random.default_rng(_draw_seed(random_state))
        return self._predictor.posterior.draw_functional(functional, count, rng).x.T

    def _validate_rows(self, X: Any) -> Any:
        """``X`` as a table for a formula, and otherwise as a float array."""
        check_is_fitted(self, "belief_")
        if self._build_question is Response:
            return read_table(X)
        return validate_data(self, X, dtype=float, reset=False)

    def _fit_formula(self, X: Any, y: Any, seed: int) -> None:
        """Fit a `Regression` on the columns of ``X``, which may hold labels and dates."""
        require_type(self.formula, str, "formula", '"s(x) + (1|group)"')
        table = read_table(validate_data(self, X, skip_check_array=True))
        priors: Any = {} if self.prior is None else self.prior
        require_type(priors, Mapping, "With a formula, prior", '{"s(x)": bq.increasing()}')
        problem = Regression(
            f"{_RESPONSE} ~ {self.formula}",
            table.assign(**{_RESPONSE: np.ravel(y)}),
            family=self.family,
            priors=priors if self.noise is None else {**priors, "noise": self.noise},
            domains=self.domain,  # type: ignore[arg-type]
        )
        self._build_question = Response
        self._set_belief(sample(problem, random_seed=seed, progressbar=False), self.noise)

    def _fit_statement(self, X: Floats, y: Floats, seed: int) -> None:
        """Fit the user's prior on the given domain, on the rows themselves, or on a grid."""
        prior, domain, noise = self.prior, self.domain, self.noise
        require_type(prior, Statement, "prior", "bq.matern(1, 2)")
        assert isinstance(prior, Statement)
        if noise is None:
            noise = unknown("noise", pm.HalfNormal.dist(_compute_scale(y)))
        has_default_grid = domain is None and not has_kernel(prior) and X.shape[1] in _NODE_COUNTS
        if domain is None:
            domain = _build_grid(X) if has_default_grid else Points(np.unique(X, axis=0))
        require_type(domain, Domain, "Without a formula, domain", "bq.Grid(x=...)")
        assert isinstance(domain, Domain)
        problem = Problem(domain, prior, value(X).observed(y, noise))
        self._build_question = value
        self._set_belief(sample(problem, random_seed=seed, progressbar=False), noise)
        if has_default_grid:
            # A regression with this one term has the same state, and extends its grid to new rows.
            table = _build_table(X)
            term = f"s({', '.join(table.columns)})"
            regression = Regression(
                f"{_RESPONSE} ~ 0 + {term}",
                table.assign(**{_RESPONSE: y}),
                priors={term: prior, "noise": 1},
                domains={term: domain},
            )
            self._build_question = _build_response
            self._predictor = replace(self.belief_, problem=regression)

    def _fit_default(self, X: Floats, y: Floats, seed: int) -> None:
        """Fit the default Gaussian process at the mode of its hyperparameters."""
        rng, scale = np.random.default_rng(seed), _compute_scale(y)
        center, spread = X.mean(axis=0), np.where(np.ptp(X, axis=0), X.std(axis=0), 1)
        features = (X - center) / spread
        order = np.lexsort([y, *features.T])  # so that the order of the rows has no effect
        rows = order[rng.permutation(len(y))[:_MAX_TUNING_ROWS]]
        noise = self.noise
        if noise is not None:
            noise = as_number(as_positive(noise, "noise"), "noise") / scale
        mode = _tune_hyperparameters(features[rows], (y[rows] - y.mean()) / scale, noise)
        process, trend, lengths = mode["process"], mode["trend"], mode["lengths"]
        self.kernel_ = (
            1 + process * kernels.Matern(lengths, nu=2.5) + trend * kernels.DotProduct(0, "fixed")
        )
        noise = scale * mode.get("noise", noise)

        sites = rng.permutation(np.unique(features, axis=0))
        prior = kernel(scale**2 * _build_covariance(process, trend, lengths)).around(y.mean())
        problem = Problem(Points(sites[:MAX_INDUCING_POINTS]), prior)
        question, residual_sd = _project_rows(problem, features)
        problem = problem.observe(question.observed(y, np.hypot(noise, residual_sd)))
        self._build_question = partial(_build_standardized_value, center, spread)
        self._set_belief(sample(problem, random_seed=seed), noise)

    def _set_belief(self, belief: Belief, noise: Any) -> None:
        """Store the posterior, and the posterior mean of ``noise`` if it is an unknown."""
        self.belief_ = self._predictor = belief
        self.noise_ = belief.unknowns.get(
            "noise" if noise is None else getattr(noise, "name", ""), noise
        )


def _build_covariance(process: Any, trend: Any, lengths: Any) -> Any:
    """The default prior's covariance function."""
    count = lengths.shape[0] if isinstance(lengths, np.ndarray) else lengths.type.shape[0]
    cov = pm.gp.cov
    return cov.Constant(1) + process * cov.Matern52(count, lengths) + trend * cov.Linear(count, 0)


def _tune_hyperparameters(features: Floats, y: Floats, noise: float | None) -> dict[str, Any]:
    """The mode of the default prior's hyperparameters, for standardised data."""
    count = features.shape[1]

    def build_unknown(name: str, median: Any, log_sd: float = _LOG_PRIOR_SD) -> Any:
        return unknown(name, pm.LogNormal.dist(np.log(median), log_sd, shape=np.shape(median)))

    # At these medians the process and the trend each have the variance of y, and the noise a tenth.
    covariance = _build_covariance(
        build_unknown("process", 1.0),
        build_unknown("trend", 1 / count),
        build_unknown("lengths", np.full(count, count**0.5)),
    )
    sd = build_unknown("noise", 0.1**0.5, _LOG_PRIOR_SD / 2) if noise is None else noise
    sites = Points(np.unique(features, axis=0))
    return find_map(Problem(sites, kernel(covariance), value(features).observed(y, sd))).unknowns


def _project_rows(problem: Problem, rows: Floats) -> tuple[Question, Floats]:
    """The prior mean at ``rows`` given the sites, and the remaining sd, which is zero at a site.

    Treating the remainders as independent is FITC (Snelson and Ghahramani 2006).
    """
    matrices, offsets, variances = [], [], []
    for start in range(0, len(rows), _BATCH_SIZE):
        question = value(rows[start : start + _BATCH_SIZE])
        functional = question.compile_functional(problem.domain).fix_extensions({}, 0)
        roots = [matrix for block, matrix in functional.terms.items() if block != FUNCTION]
        matrices.append(functional.terms[FUNCTION])
        offsets.append(functional.offset)
        variances.append(sum((root.power(2).sum(axis=1) for root in roots), 0 * functional.offset))
    question = linear(sparse.vstack(matrices, "csr")) + np.concatenate(offsets)
    return question, np.sqrt(np.concatenate(variances))


def _build_standardized_value(center: Floats, spread: Floats, X: Floats) -> Question:
    """The function's values at the standardised rows of ``X``."""
    return value((X - center) / spread)


def _build_table(X: Floats) -> pd.DataFrame:
    """``X`` with the axis names of the default grid."""
    return pd.DataFrame(X).add_prefix("x")


def _build_response(X: Floats) -> Question:
    """The expected response at the rows of ``X``."""
    return Response(_build_table(X))


def _build_grid(X: Floats) -> Grid:
    """A grid that reaches half the range of each feature beyond it."""
    low, high = X.min(axis=0), X.max(axis=0)
    if (low == high).any():
        raise ValueError("A feature is constant, so it spans no grid; drop it, or pass a domain.")
    nodes = np.linspace(1.5 * low - high / 2, 1.5 * high - low / 2, _NODE_COUNTS[X.shape[1]])
    return Grid(**{name: axis.to_numpy() for name, axis in _build_table(nodes).items()})


def _compute_scale(y: Floats) -> float:
    """The sd of ``y``; for a constant, its magnitude or 1."""
    return float(y.std() if np.ptp(y) else abs(y[0]) or 1)


def _draw_seed(random_state: Any) -> int:
    """An integer seed from any form of scikit-learn's ``random_state``."""
    return int(check_random_state(random_state).randint(2**31 - 1))
