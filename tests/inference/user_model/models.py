"""PyMC models whose posteriors have a closed form or a one-dimensional quadrature."""

import numpy as np
import pymc as pm
from scipy import special, stats

SCHOOLS = list("ABCDEFGH")
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # Rubin (1981)
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
DEMAND = [3, 5, 4]
DEMAND_PREDICTIVE = stats.nbinom(14, 3.5 / 4.5)
X = np.linspace(-1, 2, 12)
Y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.5, len(X))


def build_demand_model():
    """Poisson counts with a conjugate prior."""
    with pm.Model() as model:
        pm.Poisson("demand", pm.Gamma("rate", 2, 0.5), observed=DEMAND)
    return model


def build_schools_model():
    """The centered form, on which NUTS diverges."""
    with pm.Model(coords={"school": SCHOOLS}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, dims="school")
        pm.Normal("y", theta, ERRORS, observed=EFFECTS, dims="school")
    return model


def compute_schools_marginal():
    """Return a grid of tau, its probabilities, and the log evidence."""
    logs = np.linspace(-12, 6, 901)
    covariances = [np.diag(ERRORS**2 + tau**2) + 25 for tau in np.exp(logs)]
    terms = [stats.multivariate_normal(cov=each).logpdf(EFFECTS) for each in covariances]
    terms += stats.halfcauchy(scale=5).logpdf(np.exp(logs)) + logs + np.log(logs[1] - logs[0])
    return np.exp(logs), special.softmax(terms), special.logsumexp(terms)


def build_line_model():
    """A regression with a known noise sd, whose inputs are ``pm.Data``."""
    with pm.Model(coords={"term": ["intercept", "slope"], "row": range(len(X))}) as model:
        x, beta = pm.Data("x", X, dims="row"), pm.Normal("beta", 0, 3, dims="term")
        mean = pm.Deterministic("mean", beta[0] + beta[1] * x, dims="row")
        pm.Normal("y", mean, 0.5, observed=Y, dims="row")
    return model


def compute_line_posterior(prior_precision=1 / 9):
    """Return the mean and covariance of the line's coefficients."""
    design = np.vander(X, 2, increasing=True)
    covariance = np.linalg.inv(design.T @ design / 0.25 + prior_precision * np.eye(2))
    return covariance @ design.T @ Y / 0.25, covariance
