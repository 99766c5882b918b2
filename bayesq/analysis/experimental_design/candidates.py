"""The candidate measurements of an experimental design."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesq.likelihoods.devices import Device, resolve_device
from bayesq.model.factors import Observations
from bayesq.model.measurement import Measurement
from bayesq.posterior.labeling import build_entry_index
from bayesq.regression import Regression, Response
from bayesq.specification import Problem, Question, Statement
from bayesq.validation import Indices, as_table, require_type

type JointMeasurement = tuple[Measurement, ...]  # measurements that are taken together


@dataclass(frozen=True, eq=False)
class Candidates:
    """One question, device and measurement per name; or one of each if ``is_per_entry``.

    ``problem`` has a domain that holds the candidates and the decision's question.
    """

    problem: Problem
    names: pd.Index
    questions: tuple[Question, ...]
    devices: tuple[Device, ...]
    measurements: tuple[Measurement, ...]
    is_per_entry: bool

    @classmethod
    def from_arguments(
        cls, candidates: Any, problem: Problem, decision: Any, noise: Any, device: Any
    ) -> Self:
        """Build from a dict of questions, or from the entries of one question."""
        if noise is None and device is None:
            candidates, device = _apply_family(candidates, problem)
        if is_per_entry := not isinstance(candidates, Mapping):
            require_type(candidates, Question, "candidates", "bq.value(x), or a dict of questions")
            if isinstance(noise, Mapping) or isinstance(device, Mapping):
                raise TypeError("A dict of noise or of devices needs a dict of candidates.")
            questions, devices = (candidates,), [resolve_device(noise, device)]
        else:
            for name, question in candidates.items():
                require_type(question, Question, f"The candidate {name!r}", "bq.value(x)")
            questions, devices = (
                tuple(candidates.values()),
                _select_devices(candidates, noise, device),
            )
        problem = problem.extend_domain(*questions, *devices, decision)
        measurements = [
            _build_measurement(*pair, problem) for pair in zip(questions, devices, strict=True)
        ]
        if not (measurements and all(each.size for each in measurements)):
            raise ValueError("candidates is empty, or holds a question with no entries.")
        if is_per_entry:
            names = build_entry_index(
                measurements[0].functional.labels, measurements[0].functional.size
            )
        else:
            names = pd.Index(list(candidates), name="question", tupleize_cols=False)
        return cls(problem, names, questions, tuple(devices), tuple(measurements), is_per_entry)

    def __len__(self) -> int:
        return len(self.names)

    def get_name(self, index: int) -> Hashable:
        """Return the name of candidate ``index``, as a built-in Python type."""
        return self.names[[index]].tolist()[0]

    def find_index(self, name: Any, available: Indices) -> int:
        """Return the first index in ``available`` whose candidate has this name."""
        try:
            return int(np.ravel(available[self.names[available].get_loc(name)])[0])
        except (KeyError, TypeError, pd.errors.InvalidIndexError) as error:
            raise ValueError(
                f"The policy chose {name!r}, which is no candidate or was asked before (see again)."
            ) from error

    def get_measurement(self, index: int) -> Measurement:
        """Return the measurement of candidate ``index``."""
        if self.is_per_entry:
            return self.measurements[0].select_entries(np.array([index]))
        return self.measurements[index]

    def build_observation(self, index: int, y: Any) -> Statement:
        """Return the statement that candidate ``index`` was observed as ``y``."""
        size = 1 if self.is_per_entry else self.measurements[index].size
        y = as_table(y, "The answer", missing=True)
        if (
            y.ndim > 1 and y.size > 1 and not self.is_per_entry
        ):  # the domain orders and checks a table
            return self.questions[index].observed(y, device=self.devices[index])
        y = np.ravel(y)
        if len(y) != size:
            raise ValueError(f"{self.get_name(index)!r} needs {size} answer(s), not {len(y)}.")
        if not self.is_per_entry:
            return self.questions[index].observed(y, device=self.devices[index])
        all_entries = np.where(np.arange(len(self)) == index, y, np.nan)
        return self.questions[0].observed(all_entries, device=self.devices[0])


def _apply_family(candidates: Any, problem: Problem) -> tuple[Any, Any]:
    """Return the candidates and devices, with each `Response` observed under the family."""
    if isinstance(candidates, Response) and isinstance(problem, Regression):
        return problem.build_prediction(candidates.table)
    if not isinstance(candidates, Mapping):
        return candidates, None
    pairs = {name: _apply_family(question, problem) for name, question in candidates.items()}
    questions, devices = ({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))
    return questions, devices


def _select_devices(candidates: Mapping[Hashable, Any], noise: Any, device: Any) -> list[Device]:
    """Return each candidate's device; ``noise`` and ``device`` may be dicts by name."""

    def get_setting(given: Any, name: Hashable) -> Any:
        """Return the candidate's entry of a dict, or else the shared value."""
        return given.get(name) if isinstance(given, Mapping) else given

    by_name = [given for given in (noise, device) if isinstance(given, Mapping)]
    if invalid_names := [name for given in by_name for name in given if name not in candidates]:
        raise ValueError(
            f"noise or device names {invalid_names}, which are not among the candidates."
        )
    devices = []
    for name in candidates:
        pair = get_setting(noise, name), get_setting(device, name)
        if len(by_name) == 1 and name in by_name[0]:  # the other argument is the default
            pair = (pair[0], None) if by_name[0] is noise else (None, pair[1])
        try:
            devices.append(resolve_device(*pair))
        except ValueError as error:
            raise ValueError(f"For the candidate {name!r}: {error}") from error
    return devices


def _build_measurement(question: Question, device: Device, problem: Problem) -> Measurement:
    """Bind the measurement at the problem's ``beta``, as it will be once it is data."""
    measurement = Measurement.from_question(question, device, problem.domain)
    measurement.check_parameters()
    return Observations(measurement, np.empty(0), np.empty(0, np.intp), None, problem.beta).tempered
