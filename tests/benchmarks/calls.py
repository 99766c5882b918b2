"""Time each public call at 50, 500 and 5,000 nodes, worst first.

The floor at each size is the exact posterior of a Matérn prior, from its statements to its mean,
its sd and 4,000 draws. A fifth of the nodes are observed, and a decision concerns the last fifth.
Times are CPU seconds on one thread, after a first call on other data. A belief that a call takes as
input is computed beforehand, with empty caches.
"""

import argparse
import io
import time
from dataclasses import replace
from functools import cached_property

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from scipy import sparse, stats
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_limits

import bayesq as bq
from bayesq import actions, costs, devices, losses, risks

SIZES = (50, 500, 5_000)
MAX_CALL_SECONDS = 2.0  # seconds; after a call this slow, larger sizes are left out
NOISE, SHORTAGE_LOSS = 0.3, losses.Linear(under=4, over=1)


class Case:
    """Noisy observations of a curve that is near one of two templates."""

    def __init__(self, size, seed):
        self.rng = rng = np.random.default_rng([size, seed])
        self.size, self.nodes = size, np.linspace(0, 1, size)
        self.grid, self.matern = bq.Grid(x=self.nodes), bq.matern(0.5, 0.2)
        self.templates = [np.sin(6 * self.nodes), np.sin(6 * self.nodes) ** 2]
        self.x = rng.choice(self.nodes[: -size // 5], size // 5, replace=False)
        self.y = rng.normal(np.sin(6 * self.x), NOISE)
        self.observed_values, self.future_values = (
            bq.value(self.x),
            bq.value(self.nodes[-size // 5 :]),
        )
        self.data = self.observed_values.observed(self.y, noise=NOISE)
        self.either = bq.either([self.matern.around(t) for t in self.templates])
        self.gaussian_problem, self.problem = (
            self.build_problem(p) for p in (self.matern, self.either)
        )
        self.belief = bq.sample(replace(self.problem), random_seed=seed)

    def build_problem(self, prior, data=None):
        return bq.Problem(self.grid, prior, self.data if data is None else data)

    def build_decision(self, loss=SHORTAGE_LOSS, **parts):
        return bq.Decision(self.future_values, loss, noise=NOISE, **parts)

    @cached_property
    def curves(self):
        return self.templates[0] + self.rng.normal(0, self.size**-0.5, (20, self.size)).cumsum(1)

    @cached_property
    def table(self):
        X = self.rng.normal(size=(self.size, 3))
        return X, self.rng.normal(np.sin(X[:, 0]) + X[:, 1], NOISE)

    def draw_counts(self):
        return self.rng.poisson(np.exp(self.y))


def summarize_posterior(problem):
    belief = bq.sample(problem, random_seed=0)
    return belief.mean(), belief.sd(), belief.draws()


def build_plane_problem(case):
    side = np.linspace(0, 1, round(case.size**0.5))
    data = bq.value(case.rng.random((len(case.y), 2))).observed(case.y, noise=NOISE)
    return bq.Problem(bq.Grid(x=side, y=side), case.matern, data)


def build_graph_problem(case):
    ring = sparse.diags_array([1.0, 1, 1, 1], offsets=[-7, -1, 1, 7], shape=(case.size, case.size))
    data = bq.value(np.arange(0, case.size, 5)).observed(case.y, noise=NOISE)
    return bq.Problem(bq.Graph(ring), bq.smooth(order=1, sd=1), data)


def sweep_landau_strength(case):
    concepts = [bq.sobolev([1, 0.01]).around(level) for level in (1, -1)]
    data = case.observed_values.observed(0.1 * case.y, noise=len(case.y) ** 0.5)
    return bq.phase_diagram(
        lambda g: case.build_problem(bq.landau(*concepts, strength=g), data),
        np.linspace(0.1, 2, 20),
    )


def render_figure(axes):
    figure = np.ravel(axes)[0].figure
    figure.savefig(io.BytesIO(), format="raw")
    plt.close(figure)


CONCEPTS = {
    "smooth": lambda case: bq.smooth(order=2, sd=10),
    "sobolev": lambda case: bq.sobolev([1, 0.1, 0.001]),
    "symmetric": lambda case: case.matern & bq.symmetric(lambda x: 1 - x, 0.3),
    "periodic": lambda case: case.matern & bq.periodic(0.25, 0.3),
    "invariant": lambda case: case.matern & bq.invariant(lambda x: x, 1),
    "independent": lambda case: bq.independent(1),
    "kernel": lambda case: bq.kernel(pm.gp.cov.ExpQuad(1, 0.2)),
    "quadratic": lambda case: bq.quadratic(
        sparse.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(case.size, case.size))
    ),
    "basis": lambda case: bq.basis(np.vander(case.nodes, 5), 1),
    "like": lambda case: bq.like(case.curves),
    "either": lambda case: case.either,
    "sum": lambda case: case.matern + bq.matern(0.1, 0.02),
}
NOT_GAUSSIAN = {
    "local_either": lambda case: case.matern & bq.local_either(case.templates, 1),
    "landau": lambda case: bq.landau(
        *map(bq.sobolev([1, 0.01]).around, case.templates), strength=0.1
    ),
    "bounded": lambda case: case.matern & bq.bounded(-0.5, 0.5),
    "increasing": lambda case: case.matern & bq.increasing(),
    "fuzzy": lambda case: case.matern & bq.fuzzy.holds(bq.fuzzy.above(bq.value(0.9), 0, 0.1)),
}
DEVICES = {
    "Gaussian": lambda case: case.data,
    "StudentT": lambda case: case.observed_values.observed(
        case.y, device=devices.StudentT(NOISE, 4)
    ),
    "EpsilonInsensitive": lambda case: case.observed_values.observed(
        case.y, device=devices.EpsilonInsensitive(0.1, NOISE)
    ),
    "Poisson": lambda case: case.observed_values.exp().observed(
        case.draw_counts(), device=devices.Poisson()
    ),
    "NegativeBinomial": lambda case: case.observed_values.exp().observed(
        case.draw_counts(), device=devices.NegativeBinomial(3)
    ),
    "Binomial": lambda case: case.observed_values.sigmoid().observed(
        1 * (case.y > 0), device=devices.Binomial()
    ),
    "Censored": lambda case: case.observed_values.observed(
        case.y.clip(max=0.8), device=devices.Censored(devices.Gaussian(NOISE), upper=0.8)
    ),
    "InputNoise": lambda case: case.observed_values.observed(
        case.y, device=devices.InputNoise(devices.Gaussian(NOISE), 0.02)
    ),
    "Custom": lambda case: case.observed_values.observed(
        case.y, device=devices.Custom(lambda q: pm.Logistic.dist(q, 0.2))
    ),
}
DECISION_OPTIONS = {
    "Squared": {"loss": losses.Squared()},
    "Absolute": {"loss": losses.Absolute()},
    "Linear": {},
    "Pinball": {"loss": losses.Pinball(0.9)},
    "Linex": {"loss": losses.Linex(1)},
    "EpsilonInsensitive": {"loss": losses.EpsilonInsensitive(0.1)},
    "Threshold": {"loss": losses.Threshold(0, 4, 1)},
    "Log": {"loss": losses.Log()},
    "Custom loss": {"loss": losses.Custom(lambda a, y: np.log1p((a - y) ** 2))},
    "Bounded": {"actions": actions.Bounded(0, 1)},
    "Integers": {"actions": actions.Integers()},
    "Choices": {"actions": actions.Choices([-1, 0, 0.5, 1])},
    "Budget": {"actions": actions.Budget(-1000)},
    "Polynomial": {"actions": actions.Polynomial(2)},
    "Steps": {"actions": actions.Steps(3)},
    "Model": {"actions": actions.Model(DecisionTreeRegressor(max_depth=2))},
    "L1": {"cost": costs.L1(0.001)},
    "Distance": {"cost": costs.Distance(bq.smooth(order=1, sd=1), 0.01)},
    "PerPiece": {"cost": costs.PerPiece(0.01)},
    "Custom cost": {"cost": costs.Custom(lambda a: 0.1 * np.mean(a**4))},
    "CVaR": {"risk": risks.CVaR(0.9)},
    "Quantile": {"risk": risks.Quantile(0.9)},
    "MeanVariance": {"risk": risks.MeanVariance(0.5)},
}
_ERM_NAMES = ("Squared", "Linear", "Linex", "EpsilonInsensitive", "Custom loss", "Custom cost")
_ERM_NAMES += ("Bounded", "Polynomial", "L1", "Distance")
_FAST_OPTIONS = {"methods": ["map-mir"], "random_seed": 0}
_BETAS = np.geomspace(0.01, 2, 20)


def _build_calls(label, table, call):
    return {f"{label} {name}": lambda case, row=row: call(case, row) for name, row in table.items()}


CALLS = {
    **_build_calls(
        "sample", CONCEPTS, lambda case, prior: summarize_posterior(case.build_problem(prior(case)))
    ),
    "sample plane": lambda case: summarize_posterior(build_plane_problem(case)),
    "sample graph": lambda case: summarize_posterior(build_graph_problem(case)),
    **_build_calls(
        "find_map", NOT_GAUSSIAN, lambda case, prior: bq.find_map(case.build_problem(prior(case)))
    ),
    **_build_calls(
        "find_map",
        DEVICES,
        lambda case, data: bq.find_map(case.build_problem(case.matern, data(case))),
    ),
    **_build_calls(
        "decide",
        DECISION_OPTIONS,
        lambda case, parts: bq.decide(case.belief, case.build_decision(**parts)),
    ),
    **_build_calls(
        "erm",
        {n: DECISION_OPTIONS[n] for n in _ERM_NAMES[:2]},
        lambda case, p: bq.erm(case.problem, case.build_decision(**p)),
    ),
    **_build_calls(
        "erm-cv",
        {name: DECISION_OPTIONS[name] for name in _ERM_NAMES},
        lambda case, parts: bq.erm(case.problem, case.build_decision(**parts), "cv"),
    ),
    "decide Basis": lambda case: bq.decide(
        case.belief, case.build_decision(actions=actions.Basis(np.vander(case.nodes, 4)))
    ),
    "sample_prior": lambda case: bq.sample_prior(case.problem, random_seed=0).draws(),
    "laplace": lambda case: bq.laplace(
        case.build_problem(case.matern, DEVICES["Poisson"](case))
    ).sd(),
    "simulate": lambda case: bq.simulate(case.problem, random_seed=0),
    "to_pymc": lambda case: bq.to_pymc(case.problem),
    "idata": lambda case: case.belief.idata,
    "loo": lambda case: case.belief.loo(),
    "risk": lambda case: bq.risk(case.belief, case.build_decision(), 0),
    "risk CVaR": lambda case: bq.risk(
        case.belief, case.build_decision(**DECISION_OPTIONS["CVaR"]), 0
    ),
    "classify": lambda case: bq.classify(case.belief),
    "invert": lambda case: bq.invert(case.belief, 0.5, noise=NOISE),
    "compare": lambda case: bq.compare(case.problem, case.build_decision(), random_seed=0),
    "study of 20": lambda case: bq.study(
        case.problem, case.build_decision(), repeats=20, **_FAST_OPTIONS
    ),
    "study of 10 x 2 sizes": lambda case: bq.study(
        case.problem, case.build_decision(), repeats=10, sizes=[3, len(case.y)], **_FAST_OPTIONS
    ),
    "backtest of 20": lambda case: bq.backtest(
        case.problem, case.build_decision(), case.curves, **_FAST_OPTIONS
    ),
    "next_question information": lambda case: bq.next_question(
        case.gaussian_problem, bq.value(), noise=NOISE
    ),
    "next_question Gaussian": lambda case: bq.next_question(
        case.gaussian_problem, case.observed_values, case.build_decision(), noise=NOISE
    ),
    "next_question mixture": lambda case: bq.next_question(
        case.problem, case.observed_values, case.build_decision(), noise=NOISE
    ),
    "ask 5": lambda case: bq.ask(
        case.gaussian_problem,
        case.observed_values,
        case.build_decision(),
        steps=5,
        noise=NOISE,
        random_seed=0,
    ),
    "policies 2 x 5": lambda case: bq.compare_policies(
        case.gaussian_problem,
        case.observed_values,
        case.build_decision(),
        steps=2,
        noise=NOISE,
        repeats=5,
        random_seed=0,
    ),
    "learnable": lambda case: bq.generalization.learnable(case.problem, case.future_values).values,
    "learnable shares": lambda case: (
        bq.generalization.learnable(case.gaussian_problem, case.future_values).shares
    ),
    "learnable mixture": lambda case: (
        bq.generalization.learnable(case.problem, case.future_values).information
    ),
    "phase_diagram": lambda case: bq.phase_diagram(case.problem, _BETAS).table,
    "phase_diagram landau": sweep_landau_strength,
    "estimator default": lambda case: (
        bq.ConceptRegressor().fit(*case.table).predict(case.table[0], True)
    ),
    "estimator stated": lambda case: (
        bq.ConceptRegressor(case.matern, noise=NOISE)
        .fit(case.x[:, None], case.y)
        .predict(case.x[:, None], True)
    ),
    "plot by matplotlib alone": lambda case: render_figure(
        plt.subplots()[1].plot(case.nodes)[0].axes
    ),
    "plot belief": lambda case: render_figure(bq.plots.belief(case.belief)),
    "plot plane": lambda case: render_figure(bq.plots.belief(bq.sample(build_plane_problem(case)))),
    "plot comparison": lambda case: render_figure(
        bq.plots.comparison(bq.compare(case.problem, case.build_decision(), **_FAST_OPTIONS))
    ),
    "plot phase_diagram": lambda case: render_figure(
        bq.plots.phase_diagram(bq.phase_diagram(case.problem, _BETAS))
    ),
    "plot study": lambda case: render_figure(bq.plots.study(CALLS["study of 20"](case))),
    "plot backtest": lambda case: render_figure(bq.plots.backtest(CALLS["backtest of 20"](case))),
    "plot policies": lambda case: render_figure(bq.plots.policies(CALLS["policies 2 x 5"](case))),
    "plot gains": lambda case: render_figure(bq.plots.gains(CALLS["next_question Gaussian"](case))),
    "plot iterates": lambda case: render_figure(
        bq.plots.iterates(bq.find_map(case.problem, scheme="newton"))
    ),
    "plot learnable": lambda case: render_figure(
        bq.plots.learnable(bq.generalization.learnable(case.gaussian_problem, case.future_values))
    ),
}


def measure_seconds(call, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    call(*arguments)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall if wall < 0.02 else cpu  # the CPU clock can be too coarse for a short call


def measure_sizes(call):
    """The seconds at each size, or why there are none."""
    call(Case(SIZES[0], 0))
    cells = []
    for size in SIZES:
        if cells and (isinstance(cells[-1], str) or cells[-1] > MAX_CALL_SECONDS):
            cells.append("-")
            continue
        try:
            cells.append(measure_seconds(call, Case(size, 1)))
        except ValueError:
            cells.append("refused")
    return cells


def compute_dense_risk(example, rng):
    """The best stock and its risk from 4,000 draws of the posterior, in NumPy and SciPy alone."""
    observed_nodes, templates = example.x.astype(int) - 1, example.templates.to_numpy().T
    prior = np.linalg.inv(example.operator)
    covariance = prior[np.ix_(observed_nodes, observed_nodes)] + example.noise**2 * np.eye(
        len(observed_nodes)
    )
    gain, residuals = (
        np.linalg.solve(covariance, prior[observed_nodes]),
        example.y - templates[:, observed_nodes],
    )
    weights = stats.multivariate_normal(cov=covariance).pdf(residuals)
    means = rng.choice(templates + residuals @ gain, 4000, p=weights / weights.sum())
    root = np.linalg.cholesky(
        prior - prior[:, observed_nodes] @ gain + NOISE**2 * np.eye(len(prior))
    )
    answers = means + rng.standard_normal(means.shape) @ root.T
    return SHORTAGE_LOSS(np.quantile(answers, 0.8, axis=0), answers).mean()


def compare_with_dense():
    example, rng = bq.datasets.two_templates(), np.random.default_rng(0)

    def compute_bayesq_risk():
        plan = bq.Decision(bq.value(), SHORTAGE_LOSS, noise=NOISE)
        return bq.compare(example.problem, plan).table.loc["bayes", "risk"]

    sides = compute_bayesq_risk, lambda: compute_dense_risk(example, rng)
    np.testing.assert_allclose(*(side() for side in sides), rtol=0.02)
    bayesq_seconds, dense = np.median(
        [[measure_seconds(side) for side in sides] for _ in range(15)], axis=0
    )
    ratio = bayesq_seconds / dense
    print(f"compare on two templates: {bayesq_seconds:.4f} s, {ratio:.1f}x dense (at most 10x)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="prefixes of call names; by default all")
    prefixes = tuple(parser.parse_args().names) or ""
    if not (calls := {name: call for name, call in CALLS.items() if name.startswith(prefixes)}):
        parser.error(f"no such call; choose from {list(CALLS)}")
    plt.switch_backend("agg")
    floors = np.min(
        [measure_sizes(lambda case: summarize_posterior(case.gaussian_problem)) for _ in range(3)],
        axis=0,
    )
    lines = []
    for name, call in {**calls, "floor": None}.items():
        cells = measure_sizes(call) if call else floors
        ratios = [
            0 if isinstance(t, str) else t / floor for t, floor in zip(cells, floors, strict=True)
        ]
        formatted = (f"{t:.3f} {r:6.1f}x" if r else t for t, r in zip(cells, ratios, strict=True))
        lines.append((max(ratios), f"{name:<28}" + "".join(f"{cell:>17}" for cell in formatted)))
    print(f"{'seconds, and to the floor':<28}" + "".join(f"{size:>11,} nodes" for size in SIZES))
    print(*(line for _, line in sorted(lines, reverse=True)), sep="\n")
    if "compare" in calls:
        compare_with_dense()


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
