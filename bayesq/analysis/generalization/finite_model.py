"""Finitely many pure states and a distribution over them (Lemm 1996, sections 2 and 3)."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from reprlib import repr as brief
from typing import Any, NamedTuple, Self

import joblib
import numpy as np
import pandas as pd
from scipy.special import logsumexp, rel_entr

from bayesq.analysis.generalization import dependence
from bayesq.analysis.generalization.answers import (
    MAX_CELLS,
    AnswerSet,
    check_table_size,
    is_missing,
)
from bayesq.analysis.generalization.finite_question import (
    FiniteQuestion,
    StateSpace,
    build_joint_question,
    build_mixture_question,
    build_question,
    check_same_model,
)
from bayesq.analysis.generalization.tables import (
    align_states,
    compute_log,
    read_knowledge,
    read_table,
)
from bayesq.errors import SizeLimitError
from bayesq.lazy_imports import pm
from bayesq.validation import Floats, Indices, as_positive

type QuestionOrName = FiniteQuestion | Hashable


class QuestionSets(NamedTuple):
    """Names of questions, as `FiniteModel.question_sets` sorts them.

    Examples
    --------
    >>> signs = bq.generalization.FiniteModel.product({"a": [-1, 1], "b": [-1, 1]})
    >>> sets = signs.question_sets(relevant=["a", "b"], training=["a"])
    >>> sets.learnable, sets.unlearnable
    (('a',), ('b',))
    """

    learnable: tuple[Hashable, ...]
    unlearnable: tuple[Hashable, ...]
    direct: tuple[Hashable, ...]
    indirect: tuple[Hashable, ...]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class FiniteModel:
    """Nature is in one of finitely many pure states, and we hold a probability for each.

    ``model[name]`` is a basis question. Wherever a method takes a question, a name will do.

    Parameters
    ----------
    tables : dict or DataFrame
        For each basis question its ``p(answer | pure state)``: a DataFrame with a row a state
        and a column an answer, or a dict ``{state: {answer: probability}}``. A Series, a list
        or a column of a DataFrame gives one sure answer for each state. Rows match by label.
    knowledge : Series, dict, list or function of the state, optional
        Weights of the pure states, which are normalised; equal by default.

    Examples
    --------
    >>> pupil = {"girls": "girl", "boys": "boy", "mixed": {"girl": 0.5, "boy": 0.5}}
    >>> schools = bq.generalization.FiniteModel({"pupil": pupil})
    >>> schools.observe("pupil", "girl", "girl").knowledge.round(2).to_dict()
    {'girls': 0.8, 'boys': 0.0, 'mixed': 0.2}
    """

    _basis: dict[Hashable, FiniteQuestion]
    _log_prior: Floats
    _data: tuple[tuple[FiniteQuestion, Indices], ...]
    _log_joint: Floats  # logs, so that long data never round a state down to impossible

    def __init__(self, tables: Any, knowledge: Any = None) -> None:
        parsed = {
            name: read_table(t, f"the table of {name!r}") for name, t in _validate_items(tables)
        }
        states = next(iter(parsed.values()))[0]
        aligned = {
            name: (answers, table[align_states(rows, states, f"The table of {name!r}")])
            for name, (rows, answers, table) in parsed.items()
        }
        self._initialize_fields(
            _build_basis_questions(states, aligned), read_knowledge(knowledge, states)
        )

    @classmethod
    def product(cls, local_states: Any, knowledge: Any = None) -> Self:
        """The model whose pure states are all combinations of local states.

        ``local_states`` gives each basis question a list of sure answers, or a table with a row
        for each local state. A pure state is a tuple of local states, the last varying fastest.
        """
        local = {
            name: read_table(_label_by_value(t), f"the local states of {name!r}")
            for name, t in _validate_items(local_states)
        }
        shape = [len(rows) for rows, _, _ in local.values()]
        check_table_size(prod(shape), sum(len(a) for _, a, _ in local.values()), "The product")
        levels = [rows.to_flat_index() for rows, _, _ in local.values()]
        position = np.arange(prod(shape))
        codes = [position // prod(shape[i + 1 :]) % size for i, size in enumerate(shape)]
        states = pd.MultiIndex(levels, codes, names=list(local))
        tables = {
            name: (answers, table[rows])
            for (name, (_, answers, table)), rows in zip(local.items(), codes, strict=True)
        }
        return object.__new__(cls)._initialize_fields(
            _build_basis_questions(states, tables), read_knowledge(knowledge, states)
        )

    @property
    def basis(self) -> tuple[Hashable, ...]:
        """The names of the basis questions."""
        return tuple(self._basis)

    @property
    def states(self) -> pd.Index:
        """The labels of the pure states."""
        return self._first_question._space.labels.copy()

    @property
    def knowledge(self) -> pd.Series:
        """The probability of each pure state, given all that was observed."""
        return pd.Series(np.exp(self._log_p), index=self.states, name="probability")

    @property
    def log_evidence(self) -> float:
        """The log-probability of all that was observed."""
        return float(logsumexp(self._log_joint)) if self._data else 0.0

    def __getitem__(self, question: QuestionOrName) -> FiniteQuestion:
        if isinstance(question, FiniteQuestion):
            check_same_model([self._first_question, question])
            return question
        if not isinstance(question, Hashable):
            raise TypeError(f"Give one question, not {brief(question)}; join them with together().")
        if question not in self._basis:
            raise ValueError(f"{question!r} is none of the basis questions {brief(self.basis)}.")
        return self._basis[question]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._basis)

    def together(self, *questions: QuestionOrName) -> FiniteQuestion:
        """Ask each question once; the answer is the tuple of their answers."""
        parts = self._resolve_questions(list(questions))
        return build_joint_question(parts, f"({', '.join(str(q.name) for q in parts)})")

    def input_noise(self, weights: Mapping[QuestionOrName, float] | pd.Series) -> FiniteQuestion:
        """Ask a question drawn with these weights, and learn its answer but not which it was."""
        if not isinstance(weights, Mapping | pd.Series):
            raise TypeError("input_noise needs a dict of weights, such as {'a': 0.9, 'b': 0.1}.")
        questions = self._resolve_questions(list(weights.keys()))
        p = as_positive([weight for _, weight in weights.items()], "weights", zero=True)
        if p.ndim != 1 or not p.any():
            raise ValueError("weights must be one number for each question, not all zero.")
        return build_mixture_question([questions[i] for i in np.flatnonzero(p)], p[p > 0] / p.sum())

    def with_knowledge(self, knowledge: Any) -> Self:
        """The same pure states under another state of knowledge, with nothing observed."""
        log_prior = read_knowledge(knowledge, self.states)
        return object.__new__(type(self))._initialize_fields(self._basis, log_prior)

    def observe(self, question: QuestionOrName, *answers: Any) -> Self:
        """Bayes' update, ``p(state | y) ∝ p(y | state) p(state)``, as a new model.

        Each of ``answers`` is a reading of its own. NaN or None is no answer.
        """
        asked = self[question]
        if not answers:
            raise TypeError("observe needs an answer, as in observe(question, answer).")
        codes = np.array(
            [_encode_answer(asked, y) for y in answers if not is_missing(y)], dtype=np.intp
        )
        seen, counts = np.unique(codes, return_counts=True)
        log_joint = self._log_joint + (compute_log(asked._table[:, seen]) * counts).sum(axis=1)
        if np.isneginf(log_joint).all():
            raise ValueError(
                f"No pure state that is still possible answers {brief(list(answers))} to "
                f"{asked.name}; check the data, or allow for errors with .noisy(channel)."
            )
        data = (*self._data, (asked, codes)) if len(codes) else self._data
        model = object.__new__(type(self))
        vars(model).update(vars(self), _data=data, _log_joint=log_joint)
        return model

    def predict(self, question: QuestionOrName) -> pd.Series:
        """The probability of each answer, ``Σ p(y | state) p(state)``."""
        asked = self[question]
        p = np.exp(self._log_p) @ asked._table
        return pd.Series(p, index=asked._answers.to_index(), name="probability")

    def mutual_information(
        self, question: QuestionOrName, other: QuestionOrName | None = None
    ) -> float:
        """What one answer tells about a reading of ``other``, or about the pure state, in nats."""
        asked, p = self[question], np.exp(self._log_p)
        if other is None:
            joint = p[:, None] * asked._table
        else:
            second = self[other]
            if len(asked.answers) * len(second.answers) > MAX_CELLS:
                raise SizeLimitError(
                    f"There are over {MAX_CELLS:,} pairs of answers; coarsen them."
                )
            joint = (second._table.T * p) @ asked._table
        joint = joint[joint.any(axis=1)]
        rows = joint.sum(axis=1)
        return max(0.0, float(rows @ rel_entr(joint / rows[:, None], joint.sum(axis=0)).sum(1)))

    def equivalence_classes(self, questions: Any = None) -> pd.Series:
        """A class number for each pure state, shared by those that answer ``questions`` alike.

        Here and below, ``questions`` is one question or a list; by default, the basis.
        """
        return pd.Series(self._partition_states(questions), index=self.states, name="class")

    def rank(self, questions: Any = None) -> int:
        """The rank of the matrix ``p(y | q, class)``, over the questions and their answers."""
        parts = self._resolve_questions(questions)
        _, representatives = np.unique(self._partition_states(parts), return_index=True)
        check_table_size(len(representatives), sum(len(q.answers) for q in parts), "The rank")
        matrix = np.hstack([q._table[representatives] for q in parts])
        return int(np.linalg.matrix_rank(matrix / matrix.max(axis=0)))

    def is_minimal(self, questions: Any = None) -> bool:
        """Whether the answer probabilities determine the probability of each class.

        That is so when `rank` equals the number of equivalence classes. The model is then
        *minimal* for the questions, and the questions are *sufficient* for the model.
        """
        parts = self._resolve_questions(questions)
        return self.rank(parts) == int(self._partition_states(parts).max()) + 1

    is_sufficient = is_minimal

    def is_factorial(self, *groups: Any) -> bool:
        """Whether the knowledge is a product over the local states of the basis questions.

        Given ``groups``, each a question or a list, it is over their equivalence classes.
        """
        partitions = [
            self._partition_states(group) for group in groups or self._resolve_questions(None)
        ]
        return dependence.is_factorial(self._log_p, partitions)

    def factor_dimension(self, questions: Any = None, *, given_rest: bool = False) -> int:
        """The most questions among which the local state of one is independent of the others'.

        Knowing the local states at that many questions says something about every further one.
        The questions outside the set are summed over, or held fixed if ``given_rest``.
        """
        partitions = [
            self._partition_states(question) for question in self._resolve_questions(questions)
        ]
        return dependence.compute_factor_dimension(self._log_p, partitions, given_rest)

    def question_sets(self, *, relevant: Any, training: Any) -> QuestionSets:
        """Sort relevant questions into learnable or not, and training ones into direct or not.

        A relevant question is *unlearnable* if the local states of its basis are independent of
        those of the training basis: no training data can then change its distribution. A
        training question is *indirect* if the same holds between it and the relevant basis: it
        can help only together with a direct one. In a factorial state that leaves every local
        state open, independent means disjoint. Each argument is a list, or a dict that names
        the questions.
        """
        relevant_questions, asked = (
            self._resolve_named_questions(relevant),
            self._resolve_named_questions(training),
        )
        return QuestionSets(
            *self._split_by_dependence(relevant_questions, asked),
            *self._split_by_dependence(asked, relevant_questions),
        )

    def to_pymc(self) -> pm.Model:
        """The model as a ``pm.Model``.

        ``"state"`` is the position of the pure state in `states`. Each call of `observe` gives
        a variable ``"answer_0"``, ``"answer_1"``, ... of positions in the question's ``answers``.
        """
        # PyMC starts at the prior's mode, which the data may have ruled out.
        is_impossible = np.isneginf(self._log_joint[np.exp(self._log_prior).argmax()])
        start = int(self._log_joint.argmax()) if is_impossible else None
        with pm.Model() as model:
            state = pm.Categorical("state", p=np.exp(self._log_prior), initval=start)
            for i, (question, codes) in enumerate(self._data):
                table = pm.math.constant(question._table.copy())
                pm.Categorical(f"answer_{i}", p=table[state], observed=codes.copy())
        return model

    def __repr__(self) -> str:
        readings = sum(len(codes) for _, codes in self._data)
        states, basis = len(self._log_prior), brief(list(self._basis))
        return f"FiniteModel(states={states}, basis={basis}, readings={readings})"

    def _initialize_fields(self, basis: dict[Hashable, FiniteQuestion], log_prior: Floats) -> Self:
        """Set the fields of a new instance, and return it."""
        vars(self).update(_basis=basis, _log_prior=log_prior, _data=(), _log_joint=log_prior)
        return self

    @property
    def _first_question(self) -> FiniteQuestion:
        """Any basis question; all have the same state space."""
        return next(iter(self._basis.values()))

    @property
    def _log_p(self) -> Floats:
        """The log probability of each pure state given the observations."""
        return self._log_joint - logsumexp(self._log_joint)

    def _resolve_questions(self, questions: Any) -> list[FiniteQuestion]:
        """Return the questions, with names replaced by their basis questions."""
        if questions is None:
            return list(self._basis.values())
        if isinstance(questions, Mapping):
            questions = questions.values()
        is_name = isinstance(questions, tuple) and questions in self.basis
        if is_name or not pd.api.types.is_list_like(questions):
            questions = [questions]
        if not (parts := [self[question] for question in questions]):
            raise ValueError("The list of questions is empty; give at least one.")
        return parts

    def _resolve_named_questions(self, questions: Any) -> list[FiniteQuestion]:
        """As `_resolve_questions`, keeping the keys of a mapping as names."""
        parts = self._resolve_questions(questions)
        if not isinstance(questions, Mapping):
            return parts
        return [replace(part, name=name) for name, part in zip(questions, parts, strict=True)]

    def _partition_states(self, questions: Any) -> Indices:
        """Return a label for each pure state, shared by those that answer alike."""
        partitions = (
            dependence.partition_equal_rows(q._table) for q in self._resolve_questions(questions)
        )
        return dependence.refine_partitions(partitions, len(self._log_prior))

    def _split_by_dependence(
        self, questions: list[FiniteQuestion], others: list[FiniteQuestion]
    ) -> tuple[tuple[Hashable, ...], tuple[Hashable, ...]]:
        """Return the questions' names in two groups, by their statistical dependence."""
        other_partition = self._partition_states(
            list({name for other in others for name in other.basis})
        )
        names: dict[bool, list[Hashable]] = {False: [], True: []}
        for question in questions:
            partition = self._partition_states(list(question.basis))
            names[dependence.is_independent(self._log_p, partition, other_partition)].append(
                question.name
            )
        return tuple(names[False]), tuple(names[True])


def _validate_items(tables: Any) -> list[tuple[Hashable, Any]]:
    """Validate the mapping from question names to their descriptions."""
    if not isinstance(tables, Mapping | pd.DataFrame):
        raise TypeError(f"Give a dict with an entry for each basis question, not {brief(tables)}.")
    items = list(tables.items())
    if not items or len(dict(items)) < len(items):
        raise ValueError("A model needs one or more basis questions, each with a name of its own.")
    return items


def _label_by_value(local: Any) -> Any:
    """A sure answer is the label of its local state."""
    if isinstance(local, list | tuple | range | np.ndarray):
        return pd.Series(list(local), index=pd.Index(list(local), tupleize_cols=False))
    return local


def _build_basis_questions(
    states: pd.Index, tables: dict[Hashable, tuple[AnswerSet, Floats]]
) -> dict[Hashable, FiniteQuestion]:
    """Return the basis questions by name."""
    contents = [(repr((name, answers.labels)), table) for name, (answers, table) in tables.items()]
    levels, codes = (states.levels, list(states.codes)) if states.nlevels > 1 else ([states], [])
    labels = repr([level.tolist() for level in levels]), codes
    space = StateSpace(states, joblib.hash((labels, contents)))
    basis = {}
    for name, (answers, table) in tables.items():
        whole = FiniteQuestion(name, frozenset([name]), space, answers, table)
        basis[name] = build_question(name, [whole], answers.labels, table)
    return basis


def _encode_answer(question: FiniteQuestion, answer: Any) -> int:
    """Return the index of an answer; raise if the question does not have it."""
    position = question._answers.find_index(answer)
    if position is None:
        raise ValueError(
            f"No pure state answers {answer!r} to {question.name}; the possible answers are "
            f"{brief(list(question.answers))}."
        )
    return position
