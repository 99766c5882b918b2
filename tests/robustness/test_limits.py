"""Input above a limit raises before memory or time is spent; below it, cost is linear."""

import resource
import signal
import sys
import time
from contextlib import contextmanager
from functools import reduce
from operator import and_
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

import bayesq as bq

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")

SMALL, LARGE = bq.Grid(x=np.linspace(0, 1, 11)), bq.Grid(x=np.linspace(0, 1, 50_000))
NEAR = bq.matern(1, 0.3)


@contextmanager
def limit_memory(megabytes):
    """Allow only so much more address space than is in use."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def limit_cpu_time(seconds):
    """Limit additional CPU time. The limits are far above the need, and stop only a regression."""

    def raise_timeout(*_):
        pytest.fail(f"Still running after {seconds} s of CPU time.")

    handler, before = (
        signal.signal(signal.SIGXCPU, raise_timeout),
        resource.getrlimit(resource.RLIMIT_CPU),
    )
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 1 + seconds, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_CPU, before)
        signal.signal(signal.SIGXCPU, handler)


def test_ten_thousand_counts_emit_no_warning(recwarn):
    counts = bq.value().exp().observed(np.full(10_000, 3), device=bq.devices.Poisson())
    bq.Problem(bq.Grid(x=range(10_000)), bq.matern(1, 20), counts)
    assert not recwarn.list


@pytest.mark.slow
def test_the_cpu_time_limit_stops_an_infinite_loop():
    with pytest.raises(pytest.fail.Exception, match="Still running"), limit_cpu_time(0):
        for _ in range(10**10):
            pass


def double_repeatedly(twice, start):
    return reduce(lambda last, _: twice(last), range(40), start)


def request_excessive_draws(prior):
    return bq.sample(bq.Problem(SMALL, prior), 10**9, progressbar=False).draws()


OVERSIZED_INPUTS = {
    "kernel": (lambda: bq.Problem(LARGE, bq.kernel(pm.gp.cov.ExpQuad(1, 1))), "at most 5,000"),
    "like": (lambda: bq.Problem(LARGE, bq.like(np.eye(3, 50_000))), "at most 5,000"),
    "nodes": (lambda: bq.Grid(x=range(1000), y=range(1000), z=range(1000)), "coarser axes"),
    "alternatives": (lambda: bq.Problem(SMALL, [NEAR | NEAR] * 40), "the limit is 10,000"),
    "nesting": (lambda: reduce(lambda a, _: bq.either([a, NEAR]), range(999), NEAR), "nested"),
    "operations": (lambda: reduce(lambda q, _: q.exp(), range(999), bq.value()), "nested"),
    "doubled questions": (lambda: double_repeatedly(lambda q: q * q, bq.value()), "repeats"),
    "doubled ANDs": (lambda: double_repeatedly(lambda a: a & a, NEAR), "repeats"),
    "doubled ORs": (lambda: double_repeatedly(lambda a: bq.either([a, a]), NEAR), "repeats"),
    "exact draws": (lambda: request_excessive_draws(NEAR), "fewer draws"),
    "draws of unknowns": (
        lambda: request_excessive_draws(bq.matern(bq.unknown("sd", pm.HalfNormal.dist(1)), 1)),
        "fewer draws",
    ),
    "bounded draws": (lambda: request_excessive_draws(NEAR & bq.bounded(0)), "fewer draws"),
}


@pytest.mark.parametrize("name", OVERSIZED_INPUTS)
def test_oversized_input_raises_before_allocation(name):
    attempt, message = OVERSIZED_INPUTS[name]
    with limit_memory(500), limit_cpu_time(10), pytest.raises(ValueError, match=message):
        attempt()


def conjoin_in_loop(kind, count):
    """The mean and variance at each node after ``count`` statements, each of precision one."""
    levels = np.linspace(0, 2, count)
    if kind == "answers":
        each = [bq.value().observed(level, noise=1) for level in levels]
    else:
        each = [bq.independent(1).around(level) for level in levels]
    belief = bq.sample(bq.Problem(SMALL, reduce(and_, each, bq.independent(1).around(1))))
    return belief.mean(), belief.sd() ** 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["answers", "concepts"])
def test_ten_thousand_ands_in_a_loop(kind):
    conjoin_in_loop(kind, 2)  # libraries load their code outside the cap
    with limit_memory(1000), limit_cpu_time(60):
        mean, variance = conjoin_in_loop(kind, 10_000)
    np.testing.assert_allclose([mean, 10_001 * variance], 1)
