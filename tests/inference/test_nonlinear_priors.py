"""Fuzzy, local and interaction priors under every method, against quadrature."""

from functools import reduce
from operator import or_

import arviz_stats
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesq as bq
from tests.inference.nonlinear_priors import MODELS

QUICK = ("local and smooth",)


def parametrize_models(quick=QUICK):
    marks = {name: () if name in quick else pytest.mark.slow for name in MODELS}
    cases = [pytest.param(name, marks=marks[name]) for name in MODELS]
    return pytest.mark.parametrize("name", cases)


@parametrize_models()
def test_the_highest_mode(name):
    model = MODELS[name]()
    belief, expected = bq.find_map(model.problem), model.find_mode()
    assert_allclose(
        model.compute_log_density(*belief.mean().values), model.compute_log_density(*expected)
    )
    assert min(abs(mode.values - expected).max() for mode in belief.modes) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["landau", "similar"])
def test_each_template_has_its_mode(kind):
    x = np.linspace(0, 1, 20)
    templates = np.array([np.sin(6 * x), 5 + x, np.full(20, -3), 4 * np.cos(20 * x)])
    if kind == "landau":
        prior = bq.landau(*map(bq.independent(1).around, templates), strength=1)
    else:
        prior = bq.fuzzy.holds(reduce(or_, [bq.fuzzy.similar(t, 0.1) for t in templates]))
    modes = bq.find_map(bq.Problem(bq.Grid(x=x), prior)).modes
    found = sorted((mode.values.values for mode in modes), key=lambda f: f[0])
    assert_allclose(found, templates[[2, 0, 3, 1]], atol=1e-6)


@parametrize_models(quick=())
def test_the_pymc_model_has_the_same_density(name):
    model = MODELS[name]()
    # The default coordinates of this OR have auxiliary entries, so no point has the density of f.
    pymc_model = bq.to_pymc(model.problem, centered=True if name == "local or plain" else None)
    rng, start = np.random.default_rng(0), pymc_model.initial_point()
    points = [{k: rng.normal(size=v.shape) for k, v in start.items()} for _ in range(5)]
    outputs = [pymc_model.logp(), *pymc_model.replace_rvs_by_values([pymc_model["f"]])]
    at = pymc_model.compile_fn(outputs, inputs=pymc_model.value_vars, mode="FAST_COMPILE")
    with np.errstate(all="ignore"):
        logs, functions = zip(*map(at, points), strict=True)
    differences = np.array(logs) - model.compute_log_density(*np.transpose(functions))
    assert_allclose(differences - differences[0], 0, atol=1e-9)


@parametrize_models()
def test_laplace_has_the_curvature_of_the_density(name):
    model = MODELS[name]()
    modes = bq.laplace(model.problem).modes
    steps = 1e-3 * np.eye(2)

    def mass(f):
        def at(shift):
            return model.compute_log_density(*(f + shift))

        hessian = [[at(i + j) - at(i - j) - at(j - i) + at(-i - j) for j in steps] for i in steps]
        return np.exp(at(0)) / np.sqrt(np.linalg.det(hessian))

    if model.problem.form.size == 1:
        masses = np.array([mass(np.asarray(mode.values)) for mode in modes])
        assert_allclose([mode.weight for mode in modes], masses / masses.sum(), atol=1e-4)
    assert_allclose(sum(mode.weight for mode in modes), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["local and smooth", "local or plain", "zadeh", "data and a product", "correlation"]
)
def test_sampling(name):
    model = MODELS[name]()
    mean, sd, log_evidence = model.compute_moments()
    belief = bq.sample(model.problem, random_seed=1, progressbar=False, cores=1)
    posterior = belief.draws().to_dataset(name="f")
    for found, expected, method in [(belief.mean(), mean, "mean"), (belief.sd(), sd, "sd")]:
        error = arviz_stats.mcse(posterior, method=method)["f"]
        assert (abs(found - expected) < 4 * error).all()
    assert abs(belief.log_evidence - log_evidence) <= 4 * belief.log_evidence_se + 1e-9
