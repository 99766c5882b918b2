"""The theorem and the examples of section 2.2 of Lemm's memo."""

import itertools

import numpy as np
import pandas as pd
import pytest

from bayesq.analysis.generalization import FiniteModel

SEEDS = range(20)


def draw_random_model(rng, *, minimal):
    """Two to four questions, each with at least (or with fewer) answers than local states."""
    local = {}
    for name in "abcd"[: rng.integers(2, 5)]:
        states = rng.integers(2, 4) if minimal else rng.integers(3, 5)
        answers = states + rng.integers(2) if minimal else 2
        local[name] = pd.DataFrame(rng.dirichlet(np.ones(answers), size=states))
    return FiniteModel.product(local), [len(table) for table in local.values()]


def compute_largest_change(model):
    """The most that answers to all other questions move the prediction at any one."""
    changes = []
    for name in model.basis:
        others = model.together(*(x for x in model.basis if x != name))
        before = model.predict(name).to_numpy()
        for answer in others.answers:
            changes.append(abs(model.observe(others, answer).predict(name).to_numpy() - before))
    return np.concatenate(changes).max()


def draw_product_weights(rng, shape):
    return np.prod(np.meshgrid(*(rng.dirichlet(np.ones(n)) for n in shape), indexing="ij"), axis=0)


@pytest.mark.parametrize("minimal", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_factorial_state_never_generalizes(seed, minimal):
    rng = np.random.default_rng(seed)
    model, shape = draw_random_model(rng, minimal=minimal)
    model = model.with_knowledge(draw_product_weights(rng, shape).ravel())
    assert model.is_minimal("a") == minimal
    assert model.is_factorial()
    assert model.observe("a", 0, 1).is_factorial()
    assert model.factor_dimension() == len(shape)
    assert compute_largest_change(model) < 1e-13


@pytest.mark.parametrize("seed", SEEDS)
def test_in_a_minimal_model_any_other_state_generalizes(seed):
    rng = np.random.default_rng(seed)
    model, shape = draw_random_model(rng, minimal=True)
    weights = draw_product_weights(rng, shape).ravel()
    if seed % 2:
        weights = rng.dirichlet(np.ones(len(weights)))
    else:
        weights[weights.argmax()] *= 1.1  # barely not a product
    model = model.with_knowledge(weights)
    assert all(model.is_minimal(name) for name in model.basis)
    assert not model.is_factorial()
    assert compute_largest_change(model) > 1e-8


@pytest.mark.parametrize("seed", SEEDS)
def test_no_generalization_in_a_minimal_model_leaves_only_the_product(seed):
    rng = np.random.default_rng(seed)
    model, shape = draw_random_model(rng, minimal=True)
    model = model.with_knowledge(rng.dirichlet(np.ones(np.prod(shape))))
    # Solve for the knowledge that keeps each prediction but makes the answers independent.
    everything = model.together(*model.basis)
    single = [model.predict(name).to_numpy() for name in model.basis]
    expected = [
        np.prod([p[y] for p, y in zip(single, ys, strict=True)]) for ys in everything.answers
    ]
    weights, _, rank, _ = np.linalg.lstsq(everything.table.T, expected)
    assert rank == len(weights)
    marginals = [model.knowledge.groupby(level=x).transform("sum") for x in model.basis]
    np.testing.assert_allclose(weights, np.prod(marginals, axis=0), rtol=1e-5)


SCHOOL = {"girls": "girl", "boys": "boy", "mixed": {"girl": 0.5, "boy": 0.5}}


@pytest.mark.parametrize("mixed", [0, 0.3, 1])
def test_three_schools_need_a_repeated_question(mixed):
    model = FiniteModel({"pupil": SCHOOL}, [(1 - mixed) / 2, (1 - mixed) / 2, mixed])
    two = model["pupil"].repeat(2)
    assert model.predict("pupil")["girl"] == pytest.approx(0.5)
    assert model.predict(two)["girl", "boy"] == pytest.approx(mixed / 4)
    assert (model.rank(), model.is_minimal()) == (2, False)
    assert (model.rank(two), model.is_sufficient(two)) == (3, True)


def test_without_minimality_a_dependence_can_be_unobservable():
    model = FiniteModel.product(
        {"pupil": SCHOOL, "town": ["old", "new"]}, knowledge=[1, 0, 1, 0, 0, 2]
    )
    assert not model.is_factorial()
    assert compute_largest_change(model) < 1e-13
    two = model["pupil"].repeat(2)
    assert model.observe("town", "new").predict(two)["girl", "boy"] == pytest.approx(0.25)
    assert model.observe("town", "old").predict(two)["girl", "boy"] == 0


@pytest.fixture
def signs():
    return FiniteModel.product({"a": [-1, 1], "b": [-1, 1]})


def test_parity_is_uninformative_until_one_factor_is_known(signs):
    parity = signs["a"] * signs["b"]
    assert signs.equivalence_classes(parity).tolist() == [0, 1, 1, 0]
    assert signs.mutual_information(parity, "a") == pytest.approx(0, abs=1e-15)
    assert signs.observe("b", 1).mutual_information(parity, "a") == pytest.approx(np.log(2))
    assert signs.is_factorial("a", parity)
    assert signs.is_factorial("b", parity)
    assert not signs.is_factorial("a", "b", parity)
    assert not signs.is_factorial(["a", "b"], parity)


def test_a_sum_informs_only_at_its_extremes(signs):
    total = signs["a"] + signs["b"]
    assert signs.observe(total, 0).predict("a")[1] == pytest.approx(0.5)
    assert signs.observe(total, 2).predict("a")[1] == 1
    assert signs.observe(total, 0).observe("b", -1).predict("a")[1] == 1
    assert signs.mutual_information(total, "a") == pytest.approx(np.log(2) / 2)


def test_the_gap_is_not_independent_of_the_sum_as_the_memo_has_it(signs):
    a, b = signs["a"], signs["b"]
    assert not signs.is_factorial(abs(a - b), a + b)
    assert signs.mutual_information(abs(a - b), a + b) == pytest.approx(np.log(2))


def compute_factor_dimensions(values, n, weight):
    model = FiniteModel.product(dict.fromkeys(range(n), values), lambda y: weight(np.array(y)))
    return model.factor_dimension(), model.factor_dimension(given_rest=True)


def test_factor_dimension_of_a_template_prior():
    template = np.array([0.3, -1, 0.5, 2])
    assert compute_factor_dimensions(
        [-1, 0, 1], 4, lambda y: np.exp(-np.sum((y - template) ** 2))
    ) == (4, 4)


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        ([1, 2, 3, 4, 0], (1, 5 - 2)),  # one orbit; given the rest, only two neighbours matter
        ([1, 0, 3, 4, 2], (5 - 2 + 1, 5 - 1)),
        ([1, 2, 3, 0, 5, 6, 7, 4], (8 - 4 + 1, 8 - 2)),
    ],
)
def test_factor_dimension_of_a_symmetry_prior(shift, expected):
    assert (
        compute_factor_dimensions(
            [0, 1], len(shift), lambda y: np.exp(-np.sum((y - y[shift]) ** 2))
        )
        == expected
    )


@pytest.mark.parametrize("n", [3, 5])
def test_factor_dimension_is_n_less_one_for_parity_but_one_for_a_squared_sum(n):
    assert compute_factor_dimensions([0, 1], n, lambda y: y.sum() % 2) == (n - 1, 1)
    assert compute_factor_dimensions([0, 1], n, lambda y: np.exp(y.sum() % 2)) == (n - 1, 1)
    for values, c in itertools.product([[0, 1], [-1, 1]], [0.3, -0.3]):
        assert compute_factor_dimensions(values, n, lambda y, c=c: np.exp(c * y.sum() ** 2)) == (
            1,
            1,
        )


def compute_reference_factor_dimension(p, given_rest):
    def total(keep):
        return p.sum(axis=tuple(set(range(p.ndim)) - set(keep)), keepdims=True)

    best = 1
    for size in range(2, p.ndim + 1):
        for subset in map(set, itertools.combinations(range(p.ndim), size)):
            rest = set(range(p.ndim)) - subset if given_rest else set()
            for x in subset:
                apart = total({x} | rest) * total(subset - {x} | rest)
                if np.allclose(total(subset | rest) * total(rest), apart, rtol=1e-10, atol=0):
                    best = size
    return best


@pytest.mark.parametrize("given_rest", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_factor_dimension_matches_exhaustive_search(seed, given_rest):
    rng = np.random.default_rng(seed)
    bits, p = np.indices((2,) * 5), np.ones((2,) * 5)
    for _ in range(rng.integers(2, 7)):
        chosen = rng.choice(5, size=rng.integers(2, 5), replace=False)
        p *= np.where(bits[chosen].sum(axis=0) % 2, rng.choice([0, 0.5, 3]), 1)
    model = FiniteModel.product(dict.fromkeys("abcde", (0, 1)), p.ravel())
    assert model.factor_dimension(given_rest=given_rest) == compute_reference_factor_dimension(
        p, given_rest
    )


def test_a_search_past_the_limit_raises():
    with pytest.raises(ValueError, match="fewer basis questions"):
        FiniteModel(pd.DataFrame(np.eye(2, 400))).factor_dimension()


def test_a_missing_or_rare_combination_is_a_dependence():
    assert not FiniteModel({"a": [0, 1], "b": [0, 1]}).is_factorial()
    model = FiniteModel.product({"a": [0, 1], "b": [0, 1]})
    assert model.with_knowledge([1, 1e-20, 1e-20, 1e-40]).is_factorial()
    assert not model.with_knowledge([1, 1e-20, 1e-20, 2e-40]).is_factorial()
    assert not model.with_knowledge([1, 1e-20, 1e-20, 0]).is_factorial()


def test_question_sets_follow_the_bases_and_the_knowledge():
    model = FiniteModel.product(dict.fromkeys("abc", (-1, 1)))
    parity = model["a"] * model["b"]
    sets = model.question_sets(relevant=["a", "c"], training=[parity, "b"])
    assert sets == (("a",), ("c",), ("a * b",), ("b",))
    assert model.mutual_information("b", "a") == pytest.approx(0, abs=1e-15)
    assert model.mutual_information(model.together(parity, "b"), "a") == pytest.approx(np.log(2))
    tied = model.observe(model["b"] - model["c"], 0)
    sets = tied.question_sets(relevant={"far": "c"}, training=[parity, "b"])
    assert sets == (("far",), (), ("a * b", "b"), ())
