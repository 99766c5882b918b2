"""Unknowns and their priors, which may be hierarchical or restricted by a transform."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.unknowns import (
    evaluate_at_support_point,
    find_random_parameters,
    get_default_transform,
    get_model_transform,
    is_distribution,
    is_model_variable,
    substitute_variables,
)
from bayesq.validation import require_type


def unknown(name: str, prior: Tensor, *, transform: Any = None) -> Tensor:
    """A hyperparameter, to be inferred with the function.

    The result is a PyTensor variable. It, or any expression of it, can stand for a numeric
    parameter of a concept, template or device, or for the weights of `either`.

    Parameters
    ----------
    name : str
        Its name in results.
    prior : PyMC distribution
        A continuous ``pm.X.dist(...)``. Its parameters may be other unknowns, or distributions,
        which become the unknowns ``"<name>_parent"``, ``"<name>_parent_2"`` and so on.
    transform : PyMC transform, optional
        Restricts the prior to the transform's range, as ``ordered``, ``log`` and ``Interval`` of
        ``pm.distributions.transforms`` do. The restricted prior is normalized.

    Examples
    --------
    >>> bq.matern(sd=bq.unknown("sd", pm.HalfNormal.dist(2)), length=3)
    matern(sd=sd, length=3)
    >>> ordered = pm.distributions.transforms.ordered
    >>> low, high = bq.unknown("levels", pm.Normal.dist(0, 5, shape=2), transform=ordered)
    """
    require_type(name, str, "name", '"length"')
    _check_prior(name, prior)
    if is_model_variable(prior):
        transform = _get_declared_transform(name, prior, transform)
    parents = [each for each in find_random_parameters(prior) if not is_model_variable(each)]
    (prior,) = substitute_variables(
        [prior], {each: _convert_parent(each, name, index) for index, each in enumerate(parents)}
    )
    shape = tuple(int(length) for length in pm.pytensorf.constant_fold(tuple(prior.shape)))
    variable = pt.TensorType("float64", shape)(name)
    variable.tag.bayesq_prior = (
        prior if transform is None else _restrict_prior(name, prior, transform)
    )
    return variable


def _check_prior(name: str, prior: Tensor) -> None:
    """Raise unless ``prior`` is a PyMC distribution with a density."""
    if not is_distribution(prior):
        raise TypeError(
            f"The prior of unknown {name!r} must be a PyMC distribution such as "
            f"pm.HalfNormal.dist(1), not {prior!r}."
        )
    if not prior.dtype.startswith("float"):
        raise ValueError(
            f"Unknown {name!r} is discrete; state a choice with bq.either or pm.Mixture instead."
        )
    atomic = (pm.Censored, pm.DiracDelta)  # a hurdle or a mixture may hold them
    if any(v.owner and isinstance(v.owner.op, atomic) for v in ancestors([prior])):
        raise ValueError(
            f"The prior of unknown {name!r} has point masses, so it has no density. Use "
            "pm.Truncated or a plain number, or state a choice with bq.either."
        )


def _convert_parent(distribution: Tensor, child_name: str, index: int) -> Tensor:
    """The unknown for a random parameter. Priors that share the parameter share the unknown."""
    source, variable = getattr(distribution.tag, "bayesq_unknown", (None, None))
    if source is not distribution:  # a clone inherits the tag
        suffix = f"_{index + 1}" if index else ""
        variable = unknown(f"{child_name}_parent{suffix}", distribution)
        distribution.tag.bayesq_unknown = distribution, variable
    return variable


def _get_declared_transform(name: str, variable: Tensor, transform: Any) -> Any:
    """The transform of a model variable, which only its model records."""
    model = pm.Model.get_context(error_if_none=False)
    if model is None or variable not in model.rvs_to_transforms:
        raise ValueError(
            f"The prior of unknown {name!r} is the model variable {variable.name!r}, whose "
            "transform is not known outside its model. Pass pm.X.dist(...), and any transform as "
            "bq.unknown(name, prior, transform=...)."
        )
    return get_model_transform(variable) if transform is None else transform


def _restrict_prior(name: str, prior: Tensor, transform: Any) -> Tensor:
    """The normalized restriction of ``prior`` to the range of ``transform``."""
    from bayesq.symbolic.ordered import build_ordered_prior  # it subclasses PyMC's classes

    transforms = pm.distributions.transforms
    require_type(transform, transforms.Transform, "transform", "transforms.ordered")
    if isinstance(transform, transforms.ChainedTransform):
        for each in transform.transform_list:
            prior = _restrict_prior(name, prior, each)
        return prior
    if isinstance(transform, transforms.Ordered):
        prior = _restrict_prior(name, prior, transforms.log) if transform.positive else prior
        return build_ordered_prior(name, prior, transform.ascending)
    default = get_default_transform(prior)
    if transform.ndim_supp == 0 and prior.owner.op.ndim_supp == 0:
        return _truncate_prior(prior, _build_range(transform, prior), _build_range(default, prior))
    if type(transform) is type(default):
        return prior
    raise ValueError(
        f"The transform {transform.name!r} confines unknown {name!r} to a set on which its prior "
        "has no normalized density. Use a distribution on that set, such as pm.ZeroSumNormal or "
        "pm.Dirichlet."
    )


def _build_range(transform: Any, prior: Tensor) -> list[Tensor]:
    """The ends of the range of an elementwise transform."""
    if transform is None:
        return [pt.constant(-np.inf), pt.constant(np.inf)]
    if isinstance(transform, type(pm.distributions.transforms.circular)):
        return [pt.constant(-np.pi), pt.constant(np.pi)]
    ends = [transform.backward(pt.constant(x), *prior.owner.inputs) for x in (-np.inf, np.inf)]
    return [pt.minimum(*ends), pt.maximum(*ends)]


def _truncate_prior(prior: Tensor, bounds: list[Tensor], support: list[Tensor]) -> Tensor:
    """``prior`` truncated to ``bounds``, if they are narrower than its ``support``."""
    lower, upper, lowest, highest = evaluate_at_support_point([*bounds, *support])
    if np.all(lower <= lowest) and np.all(upper >= highest):
        return prior
    ends = pt.maximum(bounds[0], support[0]), pt.minimum(bounds[1], support[1])
    is_finite = np.isfinite([np.maximum(lower, lowest).max(), np.minimum(upper, highest).min()])
    limits = (end if finite else None for end, finite in zip(ends, is_finite, strict=True))
    return pm.Truncated.dist(prior, *limits)
