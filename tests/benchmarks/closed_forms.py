"""Workloads that bayesq solves without sampling."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg

import bayesq as bq
from tests.benchmarks.image_peer import INNER, NOISE, SIDE, STEP_SD, simulate_image_data
from tests.benchmarks.workload import summarize_independent_draws


def _load_two_templates(number):
    return bq.datasets.two_templates(number or None)


def _build_mixture_model(operator, templates, nodes, y, noise):
    """Non-centered on the shared operator, with the template marginalized."""
    root = linalg.cholesky(operator)
    with pm.Model() as model:
        components = [pm.MvNormal.dist(root @ t, chol=np.eye(len(root))) for t in templates]
        white = pm.Mixture("white", np.full(len(templates), 1 / len(templates)), components)
        f = pm.Deterministic("f", linalg.inv(root) @ white)
        pm.Normal("y", f[nodes], noise, observed=y)
    return model


def _build_template_model(example, y):
    nodes = np.searchsorted(example.nodes, example.x)
    return _build_mixture_model(
        example.operator, example.templates.to_numpy().T, nodes, y, example.noise
    )


def prepare_templates(number):
    example = _load_two_templates(number)

    def run_workload(seed):
        prior = bq.either(
            [bq.quadratic(example.operator).around(t) for _, t in example.templates.items()]
        )
        data = bq.value(example.x).observed(example.y, noise=example.noise)
        return bq.sample(bq.Problem(example.domain, prior, data), random_seed=seed).draws()

    return run_workload, lambda draws: summarize_independent_draws(draws.values.reshape(4000, -1))


def prepare_templates_peer(number):
    example = _load_two_templates(number)

    def run_workload(seed):
        model = _build_template_model(example, example.y)
        return pm.sample_smc(2000, chains=2, model=model, random_seed=seed, progressbar=False)

    return run_workload, lambda trace: summarize_independent_draws(
        trace.posterior["f"].values.reshape(4000, -1)
    )


def _simulate_curve_data(number):
    rng, nodes = np.random.default_rng(number), np.linspace(0, 1, 1001)
    x = rng.choice(nodes, 300)
    return nodes, x, np.sin((6 + number) * x) + 0.2 * rng.standard_normal(300)


def prepare_curve(number):
    nodes, x, y = _simulate_curve_data(number)

    def run_workload(seed):
        problem = bq.Problem(
            bq.Grid(x=nodes), bq.matern(1, 0.2), bq.value(x).observed(y, noise=0.2)
        )
        return bq.sample(problem, random_seed=seed).draws()

    return run_workload, lambda draws: summarize_independent_draws(draws.values.reshape(4000, -1))


def prepare_curve_peer(number):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    nodes, x, y = _simulate_curve_data(number)

    def run_workload(seed):
        process = GaussianProcessRegressor(kernels.Matern(0.2), alpha=0.04, optimizer=None)
        return process.fit(x[:, None], y).sample_y(nodes[:, None], 4000, random_state=seed)

    return run_workload, lambda draws: summarize_independent_draws(draws.T)


def prepare_normals(number):
    """A lower bound for `curve`: drawing as many normals as it returns."""

    def run_workload(seed):
        return np.random.default_rng(seed).standard_normal((4000, 1001))

    return run_workload, lambda _: {"work": 1}


def prepare_image(number):
    pixels, y = simulate_image_data(number)

    def run_workload(seed):
        grid = bq.Grid(row=range(SIDE), column=range(SIDE))
        prior = bq.smooth(order=1, sd=STEP_SD)
        data = bq.value(np.column_stack(np.divmod(pixels, SIDE))).observed(y, noise=NOISE)
        return bq.sample(bq.Problem(grid, prior, data), 250, random_seed=seed).draws()

    return run_workload, lambda draws: summarize_independent_draws(
        draws.values[:, :, INNER, INNER].reshape(1000, -1)
    )


def _simulate_modes_data(number):
    rng, nodes = np.random.default_rng(number), np.linspace(0, 1, 1000)
    template_values = np.sin(np.pi * np.outer(np.arange(1, 11), nodes))
    observed_indices = rng.choice(1000, 20, replace=False)
    return (
        nodes,
        template_values,
        observed_indices,
        template_values[3, observed_indices] + 0.3 * rng.standard_normal(20),
    )


_MODES_WEIGHTS = (30.0, 0.1)


def prepare_modes(number):
    nodes, template_values, observed_indices, y = _simulate_modes_data(number)

    def run_workload(seed):
        prior = bq.either([bq.sobolev(_MODES_WEIGHTS).around(shape) for shape in template_values])
        data = bq.value(nodes[observed_indices]).observed(y, noise=0.3)
        return bq.find_map(bq.Problem(bq.Grid(x=nodes), prior, data))

    return run_workload, lambda belief: _summarize_mode(belief.mean().values)


def prepare_modes_peer(number):
    nodes, template_values, observed_indices, y = _simulate_modes_data(number)
    step = nodes[1]
    cells = np.trapezoid(np.eye(1000), nodes, axis=0)

    def run_workload(seed):
        with pm.Model():
            f = pm.Flat("f", shape=1000)
            residuals = f - template_values
            squares = _MODES_WEIGHTS[0] * residuals**2 @ cells
            squares += _MODES_WEIGHTS[1] * (pt.diff(residuals) ** 2).sum(axis=1) / step
            pm.Potential("prior", pt.logsumexp(-squares / 2))
            pm.Normal("y", f[observed_indices], 0.3, observed=y)
            results = [
                pm.find_MAP({"f": s}, progressbar=False, return_raw=True) for s in template_values
            ]
        return min(results, key=lambda each: each[1].fun)[0]["f"]

    return run_workload, _summarize_mode


def _summarize_mode(f):
    return {"work": 1, "estimates": f[::111], "errors": np.zeros(10)}


def _build_decision():
    return bq.Decision(bq.value(), bq.losses.Squared(), noise=0)


def prepare_study(number, n_jobs=1):
    problem = _load_two_templates(number).problem

    def run_workload(seed):
        methods = ["bayes", "map-mir"]
        return bq.study(
            problem,
            _build_decision(),
            repeats=1000,
            methods=methods,
            n_jobs=n_jobs,
            random_seed=seed,
            progressbar=False,
        )

    return run_workload, lambda table: _summarize_risks(
        table.query("method == 'bayes'")["true_risk"].to_numpy()
    )


def prepare_study_on_two_cores(number):
    return prepare_study(number, n_jobs=2)


def prepare_study_peer(number):
    example = _load_two_templates(number)
    root = linalg.cholesky(linalg.inv(example.operator))

    def run_workload(seed):
        rng, risks = np.random.default_rng(seed), []
        for _ in range(3):
            truth = rng.choice(example.templates.to_numpy().T) + rng.standard_normal(40) @ root
            y = rng.normal(truth[np.searchsorted(example.nodes, example.x)], example.noise)
            model = _build_template_model(example, y)
            trace = pm.sample_smc(1000, chains=1, model=model, random_seed=rng, progressbar=False)
            risks.append(((trace.posterior["f"].mean(("chain", "draw")) - truth) ** 2).mean())
        return np.array(risks)

    return run_workload, _summarize_risks


def _summarize_risks(risks):
    # Three repeats cannot measure their own spread; that of a risk is about its mean.
    return {
        "work": len(risks),
        "estimates": [risks.mean()],
        "errors": [risks.mean() / len(risks) ** 0.5],
    }
