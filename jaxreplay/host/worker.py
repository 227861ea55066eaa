"""The commit protocol, which makes every call of a `HostBuffer` atomic.

Python runs signal handlers in the main thread, between any two statements. A handler may raise, or
call the same buffer. So a calling thread holds no lock and changes no state. It validates and
copies its arguments, and then commits with one `deque.append` to a log. Before that append the call
has had no effect. After it, a worker thread, where no handler runs, applies the call in log order,
whether or not the caller still waits.
"""

import atexit
import collections
import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

_CLOSED_MESSAGE = "HostBuffer is closed. Call save() or read .state before close()."


class ClosedError(RuntimeError):
    """A `HostBuffer` was closed before a call, or while it waited. Actors catch this to stop."""


class Task[T]:
    """A function call for the worker thread, and its outcome.

    `concurrent.futures.Future` does not serve: an interrupted waiter can leave its lock held.
    """

    _result: T

    def __init__(self, function: Callable[..., T], args: tuple[Any, ...]) -> None:
        self._call: Any = functools.partial(contextvars.copy_context().run, function, *args)
        self._error: BaseException | None = None
        self._waiters: list[threading.Lock] = []

    def run(self, is_cancelled: bool) -> None:
        try:
            if is_cancelled:
                raise ClosedError(_CLOSED_MESSAGE)
            self._result = self._call()
        except BaseException as error:
            self._error = error
        self._call = None
        for waiter in self._waiters:
            waiter.release()

    def wait_for_success(self) -> bool:
        """Waits until the task has run, and returns whether it raised nothing."""
        if self._call is not None:
            waiter = create_waiter()
            self._waiters.append(waiter)
            if self._call is not None:
                waiter.acquire()
        return self._error is None

    def get_result(self) -> T:
        """Waits until the task has run, and returns its result or raises its error."""
        self.wait_for_success()
        if self._error is not None:
            raise self._error
        return self._result


def create_waiter() -> threading.Lock:
    """Returns a held lock for one thread to wait on once, so an interrupt cannot block others."""
    waiter = threading.Lock()
    waiter.acquire()
    return waiter


class Worker:
    """A thread that applies a log of tasks and deferred writes in order.

    Args:
      pending_writes: Receives each deferred write when the log reaches it. Tasks consume the list.
    """

    def __init__(self, pending_writes: list[Any]) -> None:
        self.is_closed = False
        self._pending_writes, self._owner_pid = pending_writes, os.getpid()
        self._log: collections.deque[Any] = collections.deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, args=[jax.enable_x64.value], name="jaxreplay", daemon=True
        )
        self._thread.start()
        _workers.add(self)

    @property
    def queue_length(self) -> int:
        return len(self._log) + len(self._pending_writes)

    def validate_open(self) -> None:
        if os.getpid() != self._owner_pid:
            raise RuntimeError(
                f"HostBuffer was created in process {self._owner_pid}, and cannot be used in the "
                f"forked process {os.getpid()}. Send the steps to the parent process, or use actor "
                "threads."
            )
        if self.is_closed:
            raise ClosedError(_CLOSED_MESSAGE)

    def defer(self, write: Any) -> None:
        """Commits a write without waking the thread."""
        self.validate_open()
        self._log.append(write)

    def submit[T](self, function: Callable[..., T], *args: Any) -> Task[T]:
        """Commits a call, and returns without waiting for it."""
        self.validate_open()
        task = Task(function, args)
        try:
            self._log.append(task)
        finally:
            self._wakeups.put(None)
        # A concurrent `close` may have ended the thread before the append. Once the interpreter is
        # finalizing, the thread can no longer run, but `__del__` methods still call the buffer.
        if self.is_closed or sys.is_finalizing():
            self._apply_log()
        return task

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Commits a call, and returns its result. Within a task, it calls `function` directly."""
        if threading.current_thread() is self._thread:
            return function(*args)
        return self.submit(function, *args).get_result()

    def close(self, release: Callable[[], object], *, wait: bool) -> None:
        """Commits `release` as the last task. In a forked child, or if closed, does nothing."""

        def stop() -> None:
            try:
                release()
            finally:
                self.is_closed = True

        if os.getpid() == self._owner_pid:
            with contextlib.suppress(ClosedError):
                (self.call if wait else self.submit)(stop)

    def wait_until_idle(self) -> None:
        if os.getpid() == self._owner_pid:
            with contextlib.suppress(ClosedError):
                self.call(lambda: None)

    def _serve(self, enable_x64: bool) -> None:
        with jax.enable_x64(enable_x64):  # The creator may have set it for its own thread only.
            while not self.is_closed:
                self._wakeups.get()
                self._apply_log()
            self._apply_log()

    def _apply_log(self) -> None:
        while self._log:
            try:
                entry = self._log.popleft()
            except IndexError:  # After `close`, several threads may cancel the remaining tasks.
                return
            if type(entry) is Task:
                entry.run(is_cancelled=self.is_closed)
            elif not self.is_closed:
                self._pending_writes.append(entry)


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@atexit.register
def _finish_committed_calls() -> None:
    """Delays the exit until committed calls, such as an interrupted `save`, are complete."""
    for worker in list(_workers):
        worker.wait_until_idle()
