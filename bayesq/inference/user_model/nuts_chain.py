"""One chain of nutpie's NUTS (Hoffman and Gelman 2014) on any log density with a gradient."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from bayesq.parallel import propagate_interrupt, report_progress
from bayesq.validation import Floats

_STATS = {"diverging": "diverging", "energy": "energy", "lp": "logp", "n_steps": "n_steps"}
_POLL_SECONDS = 0.2  # between progress reports, which also notice a cancellation


def sample_nuts_chain(
    density: Callable[[Floats], tuple[float, Floats]],
    draw_start: Callable[[int], Floats],
    rng: np.random.Generator,
    *,
    draws: int,
    tune: int,
    thinning: int = 1,
    **options: float,
) -> tuple[Floats, dict[str, np.ndarray]]:
    """Return the positions and statistics of the kept draws; NaN if no start has a density.

    ``draw_start`` maps a seed to an initial position, and ``options`` are nutpie's.
    """
    # Not at the top: nutpie loads matplotlib, which most uses never need.
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    size, placeholder = len(draw_start(0)), {"unused": np.zeros(1)}
    positions: list[Floats] = []
    errors: list[Exception] = []

    def evaluate_density(position: Floats) -> tuple[float, Floats]:
        """Return the density, and record any exception."""
        try:
            return density(position)
        except Exception as error:  # nutpie would panic or hang, so it is raised after the run
            errors.append(error)
            return -np.inf, np.zeros(size)

    def record_position(position: Floats) -> dict[str, Floats]:
        """Store a draw here; nutpie's own trace is slow to convert."""
        positions.append(position.copy())
        return placeholder

    def create_density() -> Callable[[Floats], tuple[float, Floats]]:
        """Prepare the calling thread, and return the density."""
        np.seterr(all="ignore")  # for nutpie's own thread
        return evaluate_density

    shapes = [np.dtype(float)], [(1,)], list(placeholder)
    model = from_pyfunc(
        size, create_density, lambda *_: record_position, *shapes, make_initial_point_fn=draw_start
    )
    options |= {"draws": draws * thinning, "tune": tune, "seed": int(rng.integers(2**32))}
    sampler = nutpie.sample(
        model, chains=1, progress_bar=False, blocking=False, return_raw_trace=True, **options
    )
    trace, reported = None, 0
    try:
        with propagate_interrupt():
            while trace is None and not errors:
                with suppress(TimeoutError):
                    trace = sampler.wait(timeout=_POLL_SECONDS)
                count = len(positions)
                report_progress((count - reported) / (tune + draws * thinning))
                reported = count
    except RuntimeError:  # no start has a finite density
        pass
    finally:
        if trace is None:
            with suppress(RuntimeError, ValueError):
                sampler.cancel()
    if errors:
        raise errors[0]
    if trace is None:
        return np.full((draws, size), np.nan), {name: np.zeros(draws) for name in _STATS}
    table = trace.get_arrow_trace()[1][0]
    steps = {
        n: np.array(table.column(k).to_numpy())[tune:].reshape(draws, -1) for n, k in _STATS.items()
    }
    stats = {n: x.any(axis=1) if n == "diverging" else x[:, 0] for n, x in steps.items()}
    return np.array(positions[tune::thinning]), stats
