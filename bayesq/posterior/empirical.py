"""A posterior represented by draws. A point estimate is the case of one draw."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bayesq.model.functional import Functional
from bayesq.posterior.base import Posterior
from bayesq.posterior.draws import Draws
from bayesq.validation import Floats, Mask

_BLOCK_ELEMENT_COUNT = 2_000_000  # 16 MB per block of draws


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EmpiricalPosterior(Posterior):
    """Equally weighted ``draws`` with the chains concatenated, and the sampler's ``stats``."""

    draws: Draws
    stats: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_posterior(cls, posterior: Posterior, draws: Draws) -> Self:
        """``draws`` in place of the default draws of ``posterior``."""
        fields = {name: getattr(posterior, name) for name in Posterior.__dataclass_fields__}
        return cls(draws=draws, stats=posterior.sample_stats, **fields)

    @property
    def hyperparameter_draws(self) -> dict[str, Floats]:
        return self.draws.hyperparameters

    @property
    def hyperparameter_means(self) -> dict[str, Floats]:
        return {name: values.mean(axis=0) for name, values in self.hyperparameter_draws.items()}

    @property
    def is_point(self) -> bool:
        return self.shape == (1, 1)

    @property
    def is_sampled(self) -> bool:
        return not self.is_point

    @property
    def sample_stats(self) -> dict[str, np.ndarray]:
        return self.stats

    def compute_mean(self, functional: Functional) -> Floats:
        if not (functional.is_linear and functional.extensions):
            return super().compute_mean(functional)
        # The conditional mean outside the domain has less Monte Carlo error than draws there.
        sums = (
            functional.evaluate_states(
                block.x, self.layout, block.hyperparameters, None, block.component_indices
            ).sum(axis=0)
            for block in self.iterate_draws()
        )
        return sum(sums, np.zeros(functional.size)) / len(self.draws)

    def iterate_draws(
        self, size: int | None = None, rng: np.random.Generator | None = None
    ) -> Iterator[Draws]:
        draws = self.draws
        # Other draws can only be resampled from the stored ones.
        selected = None if rng is None else rng.integers(len(draws), size=size or len(draws))
        step = max(_BLOCK_ELEMENT_COUNT // max(draws.x.shape[1], 1), 1)
        for start in range(0, len(draws if selected is None else selected), step):
            block = slice(start, start + step)
            yield draws.select_rows(block if selected is None else selected[block])

    def _restrict_support(self, mask: Mask) -> Self:
        kept = np.flatnonzero(mask[self.draws.component_indices])
        if not len(kept):
            raise ValueError(
                "No draw belongs to that alternative. To study it, solve a Problem that has it "
                "alone."
            )
        stats = {name: values[kept] for name, values in self.stats.items()}
        return replace(self, draws=self.draws.select_rows(kept), stats=stats, shape=(1, len(kept)))
