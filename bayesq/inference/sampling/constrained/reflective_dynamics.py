"""Hamiltonian dynamics of a Gaussian with reflections (Pakman and Paninski 2014), compiled.

Only the constrained quantities are simulated. ``d`` holds them in sds from their mean, ``v`` their
velocities, and the bounds are ``-low`` and ``high``. Between reflections the motion is a rotation,
which is exact. An impulse on quantity ``j`` adds a multiple of a row of the correlation matrix to
``v``, so a reflection costs one pass over the constraints. ``displacements`` records the impulses'
effect at the end of a trajectory, from which the caller recovers the latent vector. Arrays have the
axes (trajectory, particle, quantity).
"""

import numpy as np

from bayesq.linalg.rows import compile_kernel
from bayesq.validation import Floats

_MAX_REFLECTIONS = 20_000  # in one step; beyond it, the trajectory is rejected


@compile_kernel
def _compute_collision_time(distance: float, d: float, v: float, limit: float) -> float:
    """``tan(t / 2)`` when ``distance + d cos t + v sin t`` next is zero; at most ``limit``."""
    slack, curvature = max(distance + d, 0.0), distance - d
    if slack + limit * (2 * min(v, 0.0) + limit * min(curvature, 0.0)) >= 0:
        return limit
    square = v * v - curvature * slack
    if square < 0:
        return limit
    root = np.sqrt(square)
    return min(slack / (root - v) if v < 0 else (root + v) / -curvature, limit)


@compile_kernel
def _integrate_with_reflections(
    correlation: Floats,
    limits: Floats,
    d: Floats,
    v: Floats,
    displacement: Floats,
    time: float,
    remaining_time: float,
) -> float:
    """Advance by ``time``, with ``remaining_time`` to follow; returns the moving bounds' work.

    The rows of ``limits`` are ``low``, ``high``, and the inward shift of each, times ``sin t``.
    """
    low, high, low_speed, high_speed = limits[0], limits[1], limits[2], limits[3]
    now, work = 0.0, 0.0
    for _ in range(_MAX_REFLECTIONS):
        sin, cos = np.sin(now), np.cos(now)
        first, active_index, limit_velocity = np.tan((time - now) / 2), -1, 0.0
        for j in range(len(d)):
            if low[j] < np.inf:
                x = _compute_collision_time(
                    low[j], d[j] - low_speed[j] * sin, v[j] - low_speed[j] * cos, first
                )
                if x < first:
                    first, active_index, limit_velocity = x, j, low_speed[j] * cos
            if high[j] < np.inf:
                x = _compute_collision_time(
                    high[j], -d[j] - high_speed[j] * sin, -v[j] - high_speed[j] * cos, first
                )
                if x < first:
                    first, active_index, limit_velocity = x, j, -high_speed[j] * cos
        sin_step, cos_step = 2 * first / (1 + first**2), (1 - first**2) / (1 + first**2)
        for j in range(len(d)):
            d[j], v[j] = cos_step * d[j] + sin_step * v[j], cos_step * v[j] - sin_step * d[j]
        if active_index < 0:
            return work
        now += 2 * np.arctan(first)
        limit_velocity *= np.cos(now) / cos
        impulse = 2 * (limit_velocity - v[active_index])
        work += impulse * limit_velocity
        displacement[active_index] += impulse * np.sin(time - now + remaining_time)
        row = correlation[active_index]
        for j in range(len(d)):
            v[j] += impulse * row[j]
    return np.inf


@compile_kernel
def anneal_constraints(
    correlation: Floats, distances: Floats, levels: Floats, d: Floats, velocities: Floats
) -> tuple[Floats, Floats]:
    """Tighten the bounds over a quarter period for each level; returns work and displacements.

    The dynamics preserve volume, so the mean of ``exp(-work)`` is the probability of the last
    bounds given the first (Jarzynski 1997).
    """
    work, displacements = np.zeros(len(d)), np.zeros(velocities.shape)
    limits = np.empty((4, d.shape[1]))
    for k in range(len(velocities)):
        for side in range(2):
            for j in range(d.shape[1]):
                limits[side, j] = max(distances[side, j], levels[k])
                limits[2 + side, j] = max(levels[k] - max(distances[side, j], levels[k + 1]), 0.0)
        for w in range(len(d)):
            work[w] += _integrate_with_reflections(
                correlation, limits, d[w], velocities[k, w], displacements[k, w], np.pi / 2, 0.0
            )
    return work, displacements


@compile_kernel
def _compute_potentials(precisions: Floats, slopes: Floats, d: Floats) -> Floats:
    """The sum of the log sites, for each particle."""
    totals = np.zeros(len(d))
    for w in range(len(d)):
        for j in range(len(slopes)):
            totals[w] += d[w, j] * (slopes[j] - precisions[j] * d[w, j] / 2)
    return totals


@compile_kernel
def _update_momentum(
    correlation: Floats, impulses: Floats, change: Floats, v: Floats, energy_error: Floats
) -> None:
    """Apply impulses on the first quantities, and accumulate the change in kinetic energy."""
    np.dot(impulses, correlation[: impulses.shape[1]], change)
    for w in range(len(v)):
        for j in range(impulses.shape[1]):
            energy_error[w] += impulses[w, j] * (v[w, j] + change[w, j] / 2)
        for j in range(v.shape[1]):
            v[w, j] += change[w, j]


@compile_kernel
def simulate_trajectories(
    correlation: Floats,
    distances: Floats,
    sites: Floats,
    powers: Floats,
    steps: int,
    d: Floats,
    velocities: Floats,
    times: Floats,
    energy_thresholds: Floats,
) -> tuple[Floats, Floats]:
    """Split HMC (Shahbaba et al. 2014) on the Gaussian divided by its sites to each power.

    Returns log weights and displacements. For the first quantities, ``sites`` has the precisions,
    the slopes, and a constant force that is integrated exactly. ``powers`` starts with that of the
    particles' distribution. A trajectory whose energy error exceeds its threshold is rejected, and
    its entry of ``times`` is set to zero.
    """
    (particle_count, width), count = d.shape, sites.shape[1]
    log_weights, displacements = np.zeros(particle_count), np.zeros(velocities.shape)
    limits, impulses, change = (
        np.zeros((4, width)),
        np.empty((particle_count, count)),
        np.zeros(d.shape),
    )
    drift, moved, slopes = np.zeros(width), np.empty(d.shape), np.empty(count)
    for j in range(count):
        for i in range(width):
            drift[i] += sites[2, j] * correlation[j, i]
    for k in range(len(velocities)):
        power, v, displacement = powers[k + 1], velocities[k], displacements[k]
        log_weights -= (power - powers[k]) * _compute_potentials(sites[0], sites[1], d)
        for j in range(width):
            limits[0, j], limits[1, j] = (
                distances[0, j] + power * drift[j],
                distances[1, j] - power * drift[j],
            )
            for w in range(particle_count):
                moved[w, j] = d[w, j] - power * drift[j]
        for j in range(count):
            slopes[j] = sites[1, j] + sites[2, j] - sites[0, j] * power * drift[j]
        energy_error = -power * _compute_potentials(sites[0], slopes, moved)
        for step in range(steps + 1):
            for w in range(particle_count):
                step_size = times[k, w] / steps
                remaining_time = step_size * max(steps - step - 0.5, 0.0)
                time = step_size if 0 < step < steps else step_size / 2
                energy_error[w] += _integrate_with_reflections(
                    correlation, limits, moved[w], v[w], displacement[w], time, remaining_time
                )
                sine_remaining = np.sin(remaining_time)
                for j in range(count):
                    impulses[w, j] = step_size * power * (sites[0, j] * moved[w, j] - slopes[j])
                    displacement[w, j] += sine_remaining * impulses[w, j]
            if count and step < steps:
                _update_momentum(correlation, impulses, change, v, energy_error)
        energy_error += power * _compute_potentials(sites[0], slopes, moved)
        for w in range(particle_count):
            if energy_error[w] < energy_thresholds[k, w]:
                constant_displacement = power * (1 - np.cos(times[k, w]))
                for j in range(count):
                    displacement[w, j] += constant_displacement * sites[2, j]
                for j in range(width):
                    d[w, j] = moved[w, j] + power * drift[j]
            else:
                times[k, w], displacement[w, :] = 0.0, 0.0
    return log_weights, displacements
