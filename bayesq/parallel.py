"""Seeded tasks on several cores through joblib, with a progress bar and prompt cancellation.

Tasks carry their own seeds and run with one BLAS thread, so results do not depend on where they
run. An active ``joblib.parallel_config(backend=...)``, such as Dask's, takes precedence.
"""

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import joblib
import numpy as np
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import ThreadpoolController

_MIN_THREAD_SECONDS = 0.05  # joblib polls for results every 0.01 s
_MIN_PROCESS_SECONDS = 8.0  # twice the time that a new worker takes to import PyMC
_PROGRESSBAR_DELAY = 2.0  # seconds


class _TaskMonitor:
    """The progress and cancellation state that one `WorkerPool.map` shares with its threads."""

    def __init__(self, label: str, task_count: int, display_time: float) -> None:
        self.is_cancelled, self._display_time = False, display_time
        self._completed: dict[int, float] = {}
        self._lock = threading.Lock()
        self._bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
        self._bar_id = self._bar.add_task(label, total=task_count)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a task in another process reports only its completion

    def advance_task(self, index: int, fraction: float) -> None:
        with self._lock:
            if self.is_cancelled:
                raise CancelledError
            before = self._completed.get(index, 0.0)
            self._completed[index] = min(before + fraction, 1.0)
            self._bar.advance(self._bar_id, self._completed[index] - before)
            if time.monotonic() > self._display_time:
                self._display_time = time.monotonic() + 0.1
                self._bar.start()
                self._bar.refresh()

    def cancel_tasks(self) -> None:
        with self._lock:
            self.is_cancelled = True
            if self._bar.live.is_started:
                self._bar.stop()


_current_task: ContextVar[tuple[_TaskMonitor, int] | None] = ContextVar("task", default=None)


class WorkerPool:
    """Where tasks run. ``n_jobs`` is joblib's: -1 is all cores, None its configured default."""

    def __init__(self, n_jobs: int | None, progressbar: bool = False) -> None:
        self.n_jobs = n_jobs
        self._display_time = time.monotonic() + (_PROGRESSBAR_DELAY if progressbar else np.inf)

    def map[T, R](
        self,
        function: Callable[[T], R],
        tasks: Iterable[T],
        *,
        label: str,
        seconds: float = np.inf,
        releases_gil: bool = False,
        task_count: int = 0,
    ) -> list[R]:
        """``function`` of each task, in order. The first exception cancels the rest and propagates.

        Parameters
        ----------
        seconds
            The estimated serial time. Short runs stay in this process.
        releases_gil
            Whether ``function`` is thread-safe and spends its time in NumPy or Numba kernels.
            Threads then replace processes, which saves their start-up and the pickling.
        task_count
            The number of tasks, if ``tasks`` is a generator.
        """
        min_seconds = _MIN_THREAD_SECONDS if releases_gil else _MIN_PROCESS_SECONDS
        # A daemonic process, such as a Dask worker, cannot have children.
        can_start = releases_gil or not multiprocessing.current_process().daemon
        parallel = joblib.Parallel(
            self.n_jobs if can_start and seconds >= min_seconds else 1,
            prefer="threads" if releases_gil else None,
            return_as="generator",
            batch_size=1,
            max_nbytes=None,  # memory maps are read-only, for which Numba would compile anew
        )
        task_count = len(tasks) if isinstance(tasks, Sized) else task_count
        monitor, results = _TaskMonitor(label, task_count, self._display_time), []
        calls = (joblib.delayed(_run_task)(function, monitor, *each) for each in enumerate(tasks))
        try:
            with limit_threads():
                for index, result in enumerate(parallel(calls)):
                    monitor.advance_task(index, 1.0)
                    results.append(result)
        finally:
            monitor.cancel_tasks()
        return results


def _run_task[T, R](
    function: Callable[[T], R], monitor: _TaskMonitor | None, index: int, task: T
) -> R:
    token = _current_task.set(None if monitor is None else (monitor, index))
    try:
        with limit_threads() if monitor is None else nullcontext(), np.errstate(all="ignore"):
            return function(task)
    finally:
        _current_task.reset(token)


def report_progress(fraction: float = 0.0) -> None:
    """Add ``fraction`` to the current task's progress. A cancelled thread stops in this call."""
    if (task := _current_task.get()) is not None:
        task[0].advance_task(task[1], fraction)


@contextmanager
def limit_threads() -> Iterator[None]:
    """Use one BLAS thread and ignore floating-point errors, which samplers treat as rejections."""
    # After freeing a block this large, glibc raises its mmap threshold and reuses each batch's
    # memory. Otherwise page faults take a third of the run.
    np.empty(4_000_000)
    try:
        with _get_thread_controller().limit(limits=1), np.errstate(all="ignore"):
            yield
    except SystemError as error:
        # Numba wraps a KeyboardInterrupt that arrives while a kernel runs.
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise


@contextmanager
def propagate_interrupt() -> Iterator[None]:
    """Raise the `KeyboardInterrupt` that nutpie and PyMC catch in order to return partial draws."""
    handler, signals = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def record_interrupt(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as interrupt:
            signals.append(interrupt)
            raise

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if signals:
            raise signals[0] from None


@cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()
