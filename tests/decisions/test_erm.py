"""ERM against other people's estimators, and against plain dense minimisation."""

import pickle

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import Lasso, QuantileRegressor, Ridge
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import bayesq as bq
from bayesq import actions, costs, losses

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = X @ [1.5, 0, -0.7] + 0.5 * RNG.standard_t(4, size=40)
ROWS = bq.Grid(row=np.arange(40))
XS = np.linspace(0, 1, 21)
DATA_X = XS[[1, 3, 4, 8, 8, 11, 15, 16, 19]]
DATA_Y = np.sin(5 * DATA_X) + 0.2 * RNG.normal(size=len(DATA_X))
SELECTION = 1.0 * (DATA_X[:, None] == XS)


def build_regression_problem(prior, y=Y):
    return bq.Problem(ROWS, prior, bq.value().observed(y, noise=1))


def build_curve_problem(prior, x=DATA_X, y=DATA_Y, noise=0.2):
    return bq.Problem(bq.Grid(x=XS), prior, bq.value(x).observed(y, noise=noise))


def build_decision(loss, **parts):
    return bq.Decision(bq.value(), loss, noise=0.2, **parts)


def compute_matern_covariance(sd, length):
    r = np.sqrt(3) * abs(XS[:, None] - XS) / length
    return sd**2 * (1 + r) * np.exp(-r)


class TestOtherSoftware:
    def test_least_squares(self):
        expected = X @ np.linalg.lstsq(X, Y)[0]
        by_prior = bq.erm(
            build_regression_problem(bq.basis(X, np.inf)), build_decision(losses.Squared())
        )
        by_class = bq.erm(
            build_regression_problem(None),
            build_decision(losses.Squared(), actions=actions.Basis(X)),
        )
        np.testing.assert_allclose([by_prior.values, by_class.values], [expected] * 2, atol=1e-9)

    def test_ridge(self):
        fit = bq.erm(
            build_regression_problem(bq.basis(X, 1)), build_decision(losses.Squared()), penalty=14
        )
        expected = Ridge(alpha=7, fit_intercept=False).fit(X, Y).predict(X)
        np.testing.assert_allclose(fit.values, expected, atol=1e-9)

    def test_lasso(self):
        slopes = bq.coefficient([0, 1, 2])
        decision = bq.Decision(slopes, losses.Squared(), noise=0, cost=costs.L1(0.5))
        fit = bq.erm(build_regression_problem(bq.basis(X, np.inf)), decision)
        expected = Lasso(alpha=0.25, fit_intercept=False, tol=1e-12).fit(X, Y).coef_
        np.testing.assert_allclose(fit.values, expected, atol=1e-8)
        assert fit.values[1] == expected[1] == 0

    def test_quantile_regression(self):
        fit = bq.erm(
            build_regression_problem(bq.basis(X, np.inf)), build_decision(losses.Pinball(0.8))
        )
        other = QuantileRegressor(quantile=0.8, alpha=0, fit_intercept=False).fit(X, Y)
        np.testing.assert_allclose(fit.values, other.predict(X), atol=1e-8)

    def test_support_vector_regression(self):
        covariance = compute_matern_covariance(1, 0.3)
        prior = bq.kernel(covariance) + bq.basis(np.ones((21, 1)), np.inf)
        fit = bq.erm(
            build_curve_problem(prior), build_decision(losses.EpsilonInsensitive(0.1)), penalty=0.5
        )
        other = SVR(kernel="precomputed", C=2, epsilon=0.1, tol=1e-10)
        other.fit(SELECTION @ covariance @ SELECTION.T, DATA_Y)
        np.testing.assert_allclose(fit.values, other.predict(covariance @ SELECTION.T), atol=1e-5)

    def test_isotonic_regression(self):
        y = XS + 0.3 * np.sin(40 * XS)
        fit = bq.erm(build_curve_problem(bq.increasing(), XS, y), build_decision(losses.Squared()))
        np.testing.assert_allclose(fit.values, IsotonicRegression().fit_transform(XS, y), atol=1e-7)

    def test_weighted_polynomial_between_the_nodes(self):
        x, asked = DATA_X + 0.013, np.array([0.07, 0.5, 0.99])
        line = bq.Decision(
            bq.value(asked), losses.Squared(), noise=0, actions=actions.Polynomial(2)
        )
        expected = np.polyval(np.polyfit(x, DATA_Y, 2, w=np.sqrt(1 + x)), asked)
        for prior, weights in [(None, 1 + x), (bq.matern(1, 0.3), lambda at: 1 + at)]:
            fit = bq.erm(build_curve_problem(prior, x), line, weights=weights)
            np.testing.assert_allclose(fit.values, expected, atol=1e-8)

    def test_poisson_regression(self):
        counts = np.random.default_rng(1).poisson(3 * np.exp(X @ [0.5, 0, -0.3]))
        rate = bq.value().exp()
        data = rate.observed(counts, device=bq.devices.Poisson(3))
        decision = bq.Decision(rate, losses.Log(), device=bq.devices.Poisson())
        fit = bq.erm(bq.Problem(ROWS, bq.basis(X, np.inf), data), decision)
        other = sm.GLM(counts, X, sm.families.Poisson(), exposure=np.full(40, 3)).fit(tol=1e-12)
        np.testing.assert_allclose(fit.values, np.exp(X @ other.params), rtol=1e-7)

    def test_a_tree(self):
        tree = DecisionTreeRegressor(max_depth=2)
        fit = bq.erm(
            build_curve_problem(None), build_decision(losses.Squared(), actions=actions.Model(tree))
        )
        assert not hasattr(tree, "tree_")
        expected = tree.fit(DATA_X[:, None], DATA_Y).predict(XS[:, None])
        np.testing.assert_allclose(fit.values, expected)


class TestTies:
    @pytest.mark.parametrize("loss", [losses.Squared(), losses.Linear(9, 1), losses.Linex(1)])
    def test_the_interpolant_of_least_energy(self, loss):
        kept = np.unique(DATA_X, return_index=True)[1]
        cross = compute_matern_covariance(1, 0.3) @ SELECTION[kept].T
        expected = cross @ np.linalg.solve(SELECTION[kept] @ cross, DATA_Y[kept])
        fit = bq.erm(
            build_curve_problem(bq.matern(1, 0.3), DATA_X[kept], DATA_Y[kept]), build_decision(loss)
        )
        np.testing.assert_allclose(fit.values, expected, atol=1e-7)

    @pytest.mark.parametrize("prior", [bq.matern(1, 0.3), bq.smooth(order=2, sd=1)])
    def test_answers_that_contradict_each_other(self, prior):
        grid, asked = bq.Grid(x=np.linspace(0, 1, 501)), bq.integral([0, 0.3, 0], [0.3, 0.7, 0.7])
        agreed = bq.Problem(grid, prior, asked[:2].observed([2, 3], noise=0))
        problem = bq.Problem(grid, prior, asked.observed([1, 2, 6], noise=1))
        fit = bq.erm(problem, build_decision(losses.Squared()))
        np.testing.assert_allclose(fit.values, bq.sample(agreed).mean(), atol=1e-6)

    @pytest.mark.parametrize(("template", "expected"), [(-5, 1), (2.2, 2.2), (1e6, 3)])
    def test_a_median_between_two_answers(self, template, expected):
        data = bq.value([0] * 4).observed([0, 1, 3, 8], noise=1)
        problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1).around(template), data)
        assert bq.erm(problem, build_decision(losses.Absolute())).values == pytest.approx(
            expected, abs=1e-6
        )


class TestAgainstDense:
    @pytest.mark.parametrize("concept", ["matern", "kernel"])
    @pytest.mark.parametrize("lengths", [(0.3, 0.3), (0.3, 0.33)])
    def test_an_or_is_minus_the_log_of_the_mixture(self, concept, lengths):
        covariances = [compute_matern_covariance(1, length) for length in lengths]
        templates, odds = [0.5 * XS, -0.3 + 0 * XS], np.array([0.7, 0.3])
        prior = bq.either(
            [
                (bq.matern(1, length) if concept == "matern" else bq.kernel(c)).around(t)
                for length, c, t in zip(lengths, covariances, templates, strict=True)
            ],
            odds,
        )
        g = bq.erm(build_curve_problem(prior), build_decision(losses.Squared()), penalty=0.4).values
        pairs = list(zip(templates, covariances, strict=True))
        responsibilities = special.softmax(
            np.log(odds) + [stats.multivariate_normal(*p).logpdf(g) for p in pairs]
        )
        assert responsibilities.min() > 0.01
        energy_gradient = responsibilities @ [np.linalg.solve(c, g - t) for t, c in pairs]
        np.testing.assert_allclose(
            2 * SELECTION.T @ (SELECTION @ g - DATA_Y) + 0.4 * energy_gradient, 0, atol=1e-6
        )

    def test_the_lowest_of_several_minima(self):
        near, far = bq.independent(0.5).around(-3), bq.independent(0.5).around(3)
        for y in (-0.4, 0.4):
            problem = bq.Problem(bq.Grid(x=[0, 1]), near | far, bq.value(0).observed(y, noise=1))
            fit = bq.erm(problem, build_decision(losses.Absolute()))
            np.testing.assert_allclose(fit.values, [y, 3 * np.sign(y)], atol=1e-7)

    def test_singular_alternatives(self):
        prior = bq.basis(XS[:, None], 5) | bq.basis(np.ones((21, 1)), 5)
        fit = bq.erm(build_curve_problem(prior, y=2 * DATA_X), build_decision(losses.Squared()))
        np.testing.assert_allclose(fit.values, 2 * XS, atol=1e-9)

    def test_integrals_a_budget_and_a_distance(self):
        grid = bq.Grid(x=np.linspace(0, 1, 8))
        asked = bq.integral([0, 0.3, 0.5], [0.4, 0.9, 1])
        rows, y = asked.on(grid)(np.eye(8)).T, np.array([0.5, 0.2, 0.9])
        problem = bq.Problem(grid, bq.independent(2), asked.observed(y, noise=1))
        calm = costs.Distance(bq.independent(1).around(1), 0.01)
        decision = build_decision(
            losses.Linex(0.7), actions=actions.Budget(6, lower=0.2), cost=calm
        )

        def objective(g):
            fit = np.mean(losses.Linex(0.7)(np.asarray(rows) @ g, y))
            return fit + 0.01 * np.sum((g - 1) ** 2) + 0.05 / 3 * np.sum(g**2) / 8

        expected = optimize.minimize(
            objective,
            np.full(8, 0.5),
            jac="3-point",
            bounds=[(0.2, None)] * 8,
            constraints=optimize.LinearConstraint(np.ones(8), ub=6),
            method="SLSQP",
            tol=1e-15,
        ).x
        np.testing.assert_allclose(bq.erm(problem, decision, 0.05).values, expected, atol=1e-5)

    def test_a_custom_loss_and_a_custom_cost(self):
        problem = build_curve_problem(bq.matern(1, 0.3))
        ridge = costs.Distance(bq.independent(1), 0.01)
        expected = bq.erm(problem, build_decision(losses.Squared(), cost=ridge), 0.1).values
        squared = losses.Custom(lambda a, y: (a - y) ** 2)
        own = costs.Custom(lambda a: 0.01 * np.sum(a**2))
        for loss, cost in [(squared, ridge), (losses.Squared(), own)]:
            actual = bq.erm(problem, build_decision(loss, cost=cost), 0.1).values
            np.testing.assert_allclose(actual, expected, atol=1e-5)

    def test_a_nonsmooth_loss_on_counts_with_zeros(self):
        x, y, root = np.arange(6.0), np.array([0, 3, 0, 0, 1, 0]), np.eye(6) + np.eye(6, k=1)
        data = bq.value(x).exp().observed(y, device=bq.devices.Poisson())
        problem = bq.Problem(bq.Grid(x=x), bq.quadratic(root.T @ root), data)
        stock = bq.Decision(bq.value().exp(), losses.Linear(4, 1), device=bq.devices.Poisson())

        def compute_epigraph_slacks(v):
            return np.r_[v[6:] - 4 * (y - np.exp(v[:6])), v[6:] - (np.exp(v[:6]) - y)]

        expected = optimize.minimize(
            lambda v: v[6:].sum() + 0.01 * np.sum((root @ v[:6]) ** 2) / 2,
            np.r_[np.zeros(6), np.full(6, 9.0)],
            constraints={"type": "ineq", "fun": compute_epigraph_slacks},
            options={"ftol": 1e-14, "maxiter": 500},
        ).x[:6]
        np.testing.assert_allclose(bq.erm(problem, stock, 0.01).function, expected, atol=1e-4)

    def test_a_polynomial_under_an_or_of_processes(self):
        x, y = np.linspace(0, 1, 9), np.array([0.3, 0.9, 0.4])
        prior = bq.matern(1, 0.5).around(np.sin(3 * x)) | bq.matern(2, 0.3)
        problem = bq.Problem(bq.Grid(x=x), prior, bq.value(x[::4]).observed(y, noise=1))
        gaps = 3**0.5 * abs(x[:, None] - x)
        distributions = [
            stats.multivariate_normal(mean, sd**2 * (1 + gaps / length) * np.exp(-gaps / length))
            for mean, sd, length in [(np.sin(3 * x), 1, 0.5), (0 * x, 2, 0.3)]
        ]

        def objective(coefficients):
            g = np.polyval(coefficients, x)
            return np.sum((g[::4] - y) ** 2) - 0.3 * np.logaddexp(
                *(p.logpdf(g) for p in distributions)
            )

        expected = np.polyval(
            optimize.minimize(objective, np.zeros(3), method="Powell", tol=1e-13).x, x
        )
        decision = build_decision(losses.Squared(), actions=bq.actions.Polynomial(2))
        np.testing.assert_allclose(bq.erm(problem, decision, 0.3).values, expected, atol=1e-5)

    def test_exact_constraints_in_the_prior(self):
        prior = bq.smooth(order=1, sd=1) & bq.value(0).observed(2, noise=0)
        problem = build_curve_problem(prior)
        fit = bq.erm(problem, build_decision(losses.Squared()), penalty=2 * 0.2**2)
        np.testing.assert_allclose(fit.values, bq.sample(problem).mean(), atol=1e-9)
        assert bq.erm(problem, build_decision(losses.Absolute())).values[0] == pytest.approx(2)

    @pytest.mark.slow
    def test_on_two_axes(self):
        grid, rng = bq.Grid(x=np.arange(40), y=np.arange(40)), np.random.default_rng(2)
        at, y = rng.uniform(0, 39, (30, 2)), rng.normal(size=30)
        prior = bq.smooth(order=1, sd=1)
        exact = bq.sample(bq.Problem(grid, prior, bq.value(at).observed(y, noise=0))).mean()
        problem = bq.Problem(grid, prior, bq.value(at).observed(y, noise=1))
        for loss in (losses.Squared(), losses.Pinball(0.7)):
            np.testing.assert_allclose(
                bq.erm(problem, build_decision(loss)).function, exact, atol=1e-6
            )


class TestActions:
    ONE = bq.Problem(bq.Grid(x=[0]), None, bq.value([0] * 3).observed([0.5, 2.2, 1.5], noise=1))

    @pytest.mark.parametrize(
        ("loss", "space", "expected"),
        [
            (losses.Linear(under=9, over=1), None, 2.2),
            (losses.Linear(under=1, over=9), None, 0.5),
            (losses.Linear(under=9, over=1), actions.Bounded(0, 1.7), 1.7),
            (losses.Linear(under=9, over=1), actions.Integers(), 2),
            (losses.Squared(), actions.Choices([0, 1.3, 5]), 1.3),
            (losses.Threshold(2, miss=9, false_alarm=1), None, 1),
            (losses.Threshold(2), None, 0),
        ],
    )
    def test_on_one_node(self, loss, space, expected):
        assert bq.erm(self.ONE, build_decision(loss, actions=space)).values == pytest.approx(
            expected
        )

    def test_steps(self):
        problem = build_curve_problem(None, XS[1::2], [0, 0.2, 0.1, 3, 3.2, 3.1, 2.9, 3, 2.8, 3])
        for parts in ({"actions": actions.Steps(2)}, {"cost": costs.PerPiece(0.1)}):
            fit = bq.erm(problem, build_decision(losses.Squared(), **parts))
            np.testing.assert_allclose(fit.values[[0, 5, 7, 20]], [0.1, 0.1, 3, 3])

    def test_virtual_examples_from_a_symmetry(self):
        problem = build_curve_problem(bq.smooth(order=1, sd=1), [0.1, 0.3], [1, 2])
        odd = bq.erm(
            problem, build_decision(losses.Squared()), symmetry=(lambda x: 1 - x, -1)
        ).function
        np.testing.assert_allclose(
            odd, np.interp(XS, [0.1, 0.3, 0.7, 0.9], [1, 2, -2, -1]), atol=1e-9
        )


class TestCrossValidation:
    def test_its_scores_are_those_of_fits_to_the_folds(self):
        decision, prior = build_decision(losses.Pinball(0.7)), bq.matern(1, 0.3)
        fit = bq.erm(build_curve_problem(prior), decision, "cv")
        folds = np.argsort(np.lexsort((DATA_Y, DATA_X))) % 5
        held_out_predictions = np.empty(len(DATA_Y))
        for fold in range(5):
            part = build_curve_problem(prior, DATA_X[folds != fold], DATA_Y[folds != fold])
            held_out_predictions[folds == fold] = (
                SELECTION @ bq.erm(part, decision, fit.penalty).values
            )[folds == fold]
        assert fit.validation["loss"].min() == pytest.approx(
            decision.loss(held_out_predictions, DATA_Y).mean(), 1e-4
        )
        np.testing.assert_allclose(
            fit.values, bq.erm(build_curve_problem(prior), decision, fit.penalty).values
        )

    def test_it_smooths_noisy_data(self):
        rng = np.random.default_rng(3)
        x = rng.uniform(size=60)
        problem = build_curve_problem(
            bq.smooth(order=2, sd=1), x, np.sin(5 * x) + 0.4 * rng.normal(size=60)
        )
        fits = [bq.erm(problem, build_decision(losses.Squared()), penalty) for penalty in (0, "cv")]
        errors = [np.mean((fit.values - np.sin(5 * XS)) ** 2) for fit in fits]
        assert errors[1] < errors[0] / 3

    def test_nested_classes(self):
        y = 1 - 6 * (XS - 0.4) ** 2 + 0.05 * np.random.default_rng(4).normal(size=21)
        classes = [actions.Polynomial(degree) for degree in (0, 1, 2, 9)]
        fit = bq.erm(
            build_curve_problem(None, XS, y), build_decision(losses.Squared()), classes=classes
        )
        assert fit.actions is classes[2]
        assert len(fit.validation) == 4


@pytest.mark.parametrize("loss", [losses.Squared(), losses.Linear(3, 1)])
@pytest.mark.parametrize("penalty", [0, "cv"])
def test_units_offset_order_and_missing_answers_change_nothing(loss, penalty):
    expected = bq.erm(build_curve_problem(bq.matern(1, 0.3)), build_decision(loss), penalty).values
    order = np.random.default_rng(5).permutation(len(DATA_X))
    for scale, offset in [(1e-9, 0), (1e9, 0), (1, 1e6)]:
        y = [*(scale * DATA_Y[order] + offset), np.nan]
        problem = build_curve_problem(
            bq.matern(scale, 0.3).around(offset), [*DATA_X[order], 0.5], y, 0.2 * scale
        )
        actual = bq.erm(problem, build_decision(loss), penalty).values
        np.testing.assert_allclose((actual - offset) / scale, expected, atol=1e-6)


@pytest.mark.slow
def test_unknowns_take_the_values_of_the_mode():
    problem = build_curve_problem(bq.matern(bq.unknown("sd", pm.HalfNormal.dist(2)), 0.3))
    fit = bq.erm(problem, build_decision(losses.Squared()), penalty=2 * 0.2**2)
    np.testing.assert_allclose(fit.values, bq.find_map(problem).mean(), atol=1e-7)


def test_a_fit_pickles():
    fit = bq.erm(build_curve_problem(bq.matern(1, 0.3)), build_decision(losses.Squared()), "cv")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).function, fit.function)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (bq.Problem(bq.Grid(x=XS), bq.matern(1, 1)), {}, "needs data"),
        (build_curve_problem(bq.smooth(order=2, sd=1), [0.5], [1]), {}, "slope"),
        (
            build_curve_problem(bq.smooth(order=2, sd=1), [0.2, 0.5], [1, 2]),
            {"penalty": "cv"},
            "in a fold",
        ),
        (
            build_curve_problem(bq.matern(1, 1) & bq.value().between(0, softness=1)),
            {},
            "another kind of factor",
        ),
        (
            build_curve_problem(None).observe(bq.maximum().observed(1, noise=1)),
            {},
            "entry by entry",
        ),
        (build_curve_problem(bq.matern(1, 1)), {"penalty": -1}, "penalty must be zero or positive"),
        (build_curve_problem(bq.matern(1, 1)), {"penalty": "loo"}, 'number or "cv"'),
        (build_curve_problem(bq.matern(1, 1)), {"weights": [1, 2]}, "each of the 9 entries"),
    ],
)
def test_errors_name_the_cause(problem, options, message):
    with pytest.raises(ValueError, match=message):
        bq.erm(problem, build_decision(losses.Squared()), **options)


def test_prior_breaks_tie_between_counts_at_one_position():
    """Any share between 1/5 and 4/5 loses the same there, so the line through the others wins."""
    device = bq.devices.Binomial(5)
    data = bq.value([0, 1, 1, 2]).sigmoid().observed([3, 1, 4, 4], device=device)
    problem = bq.Problem(bq.Grid(x=range(3)), bq.smooth(order=1, sd=1), data)
    fit = bq.erm(problem, bq.Decision(bq.value().sigmoid(), losses.Absolute(), device=device))
    first, last = special.logit([0.6, 0.8])
    np.testing.assert_allclose(fit.function, [first, (first + last) / 2, last], atol=1e-4)


def test_a_dense_prior_on_a_hundred_nodes_is_not_too_large_to_cross_validate():
    x = np.linspace(0, 1, 100)
    near = bq.kernel(np.exp(-(abs(x[:, None] - x) ** 1.5)))
    data = bq.value(DATA_X).observed(DATA_Y, noise=0.2)
    problem = bq.Problem(bq.Grid(x=x), near | near.around(1), data)
    fit = bq.erm(problem, build_decision(losses.Pinball(0.8)), penalty="cv")
    assert fit.validation["loss"].min() < fit.validation["loss"].iloc[0]
