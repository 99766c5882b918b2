"""Tasks in threads, processes and on Dask: results, errors, interrupts and killed workers."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor
from contextlib import suppress

import joblib
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_array_equal

import bayesq as bq
from bayesq.parallel import WorkerPool, limit_threads, propagate_interrupt, report_progress


def build_problem():
    prior = bq.matern(bq.unknown("sd", pm.HalfNormal.dist(2)), 3)
    counts = bq.value().exp().observed(np.arange(40) % 5, device=bq.devices.Poisson())
    return bq.Problem(bq.Grid(x=range(40)), prior, counts)


def draw_values(**options):
    return bq.sample(build_problem(), random_seed=5, progressbar=False, **options).draws().values


def test_short_runs_stay_in_the_calling_thread():
    def get_thread(_):
        return os.getpid(), threading.get_ident()

    assert set(WorkerPool(2).map(get_thread, range(4), label="", seconds=1)) == {get_thread(0)}


def test_an_exception_propagates_and_stops_the_other_threads():
    started, stopped = threading.Event(), threading.Event()

    def run_task(index):
        if index:
            started.wait()
            raise KeyError("from the task")
        try:
            while True:
                started.set()
                report_progress()
                time.sleep(0.01)
        finally:
            stopped.set()

    with pytest.raises(KeyError, match="from the task"):
        WorkerPool(2).map(run_task, range(2), label="", releases_gil=True)
    assert stopped.wait(60)


def test_an_interrupt_that_numba_wraps_is_unwrapped():
    with pytest.raises(KeyboardInterrupt), limit_threads():
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()


@pytest.mark.slow
def test_a_killed_worker_raises_and_leaves_no_process():
    def run_task(index):
        if index:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)

    with pytest.raises(BrokenExecutor, match="SIGKILL"):
        WorkerPool(2).map(run_task, range(2), label="")
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_dask_gives_the_same_draws():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            on_cluster = draw_values(draws=5000)
        assert cluster.scheduler.n_tasks > 0
        smc = client.submit(bq.sample, build_problem(), 100, method="smc", progressbar=False)
        assert smc.result().method == "smc"
    assert_array_equal(on_cluster, draw_values(draws=5000, cores=1))


# It has no main guard, which a child process that imports the script would need.
SCRIPT = """
import multiprocessing, os, signal, threading, warnings
import bayesq as bq, nutpie.sample, sys
from bayesq.parallel import WorkerPool

warnings.simplefilter("ignore")
signal.signal(signal.SIGINT, signal.default_int_handler)
problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), bq.value(0).observed(1, noise=1))
print(bq.sample(problem, 200, method="smc", progressbar=False).method)

def interrupt_soon(*_):
    threading.Timer(0.2, os.kill, (parent, signal.SIGINT)).start()

def wait_forever(index):
    if index:
        interrupt_soon()
    threading.Event().wait()

parent, sampler = os.getpid(), sys.modules["nutpie.sample"]._BackgroundSampler
wait = sampler.wait
sampler.wait = lambda self: interrupt_soon() or wait(self)
for call in (
    lambda: bq.sample(problem, 5_000_000, chains=2, method="nuts", progressbar=False),
    lambda: WorkerPool(2).map(wait_forever, range(2), label=""),
):
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted", len(multiprocessing.active_children()))
"""


@pytest.mark.slow
def test_a_script_runs_smc_and_can_be_interrupted(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=900)
    assert result.stdout.split("\n") == ["smc", "interrupted 0", "interrupted 0", ""], result.stderr


def test_a_caught_interrupt_is_raised_again():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), propagate_interrupt(), suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)
