"""Evaluating PyMC models by NumPy, which starts at once."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

PYTHON = Mode("py", "fast_compile")


class ModelEvaluator:
    """A model's log density and named variables as functions of one unconstrained vector."""

    def __init__(self, model, names=("f",), gradient=False):
        self.start = build_initial_point(model)
        self.size = sum(value.size for value in self.start.values())
        logp = model.logp()
        outputs = [logp, *model.replace_rvs_by_values([model[name] for name in names])]
        if gradient:
            outputs.append(pt.concatenate([g.ravel() for g in pt.grad(logp, model.value_vars)]))
        self.function = pm.compile(model.value_vars, outputs, mode=PYTHON, on_unused_input="ignore")

    def __call__(self, point):
        ends = np.cumsum([value.size for value in self.start.values()])
        pieces = zip(np.split(np.asarray(point, float), ends), self.start.values(), strict=False)
        with np.errstate(all="ignore"):
            return self.function(*(p.reshape(v.shape).astype(v.dtype) for p, v in pieces))


def build_initial_point(model):
    transforms = [(v, model.rvs_to_transforms[v]) for v in model.free_RVs]
    values = [v if t is None else t.forward(v, *v.owner.inputs) for v, t in transforms]
    shapes = pm.compile([], [v.shape for v in values], mode=PYTHON)()
    pairs = zip(model.value_vars, shapes, strict=True)
    return {value.name: np.zeros(shape, value.dtype) for value, shape in pairs}


def compute_gaussian_moments(model, name="f"):
    """The mean and sd of a variable and the log mass, for a model whose density is Gaussian."""
    evaluator = ModelEvaluator(model, [name], gradient=True)
    logp, center, slope = evaluator(np.zeros(evaluator.size))
    _, values, slopes = map(np.array, zip(*map(evaluator, np.eye(evaluator.size)), strict=True))
    covariance, response = (
        np.linalg.inv(slope - slopes),
        (values - center).reshape(evaluator.size, -1),
    )
    mode = covariance @ slope
    log_mass = logp + slope @ mode / 2 + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    variances = np.einsum("ij,ik,kj->j", response, covariance, response)
    return center.ravel() + mode @ response, np.sqrt(np.maximum(variances, 0)), log_mass


def draw_ancestrally(model, names, draws, seed=0):
    """Ancestral draws of named variables."""
    return pm.draw([model[name] for name in names], draws, random_seed=seed, mode=PYTHON)
