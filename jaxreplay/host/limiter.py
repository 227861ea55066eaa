"""Maintains the ratio of sampled to added steps, by blocking a handle's calls."""

import dataclasses
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal

from jaxreplay._utils import arguments
from jaxreplay.host.worker import Worker, create_waiter

type Operation = Literal["add", "sample"]


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """Makes a `HostBuffer`'s actors wait for its learner, and the learner for the actors.

    The target is `ratio` sampled steps for each step added beyond the first `min_size`. Adding
    blocks while the learner is more than `tolerance` behind that target, and sampling while it is
    more than `tolerance` ahead. A call that is admitted runs in full, so both never block at once.

    Attributes:
      ratio: Sampled steps for each added one. A sequence counts as its `length`, and an episode as
        `max_length`.
      min_size: Sampling blocks until this many steps have been added.
      tolerance: In sampled steps. With a larger one, threads block less often.
      timeout: The seconds after which a blocked call raises `TimeoutError`, with no effect.

    Examples:
      >>> limit = replay.RateLimit(ratio=8, min_size=5, tolerance=0, timeout=0)
      >>> buffer = replay.HostBuffer(example, 100, rate_limit=limit)
      >>> buffer.sample(8)  # doctest: +ELLIPSIS
      Traceback (most recent call last):
      TimeoutError: Sampling waited 0 s for the actors: 0 of min_size=5 steps have been added...
    """

    ratio: float
    min_size: int = 1
    tolerance: float = 1000
    timeout: float | None = None

    def __post_init__(self) -> None:
        validated = {
            "ratio": arguments.validate_range("ratio", self.ratio, 1e-9),
            "min_size": arguments.validate_integer("min_size", self.min_size),
            "tolerance": arguments.validate_range("tolerance", self.tolerance, 0),
        }
        if self.timeout is not None:
            validated["timeout"] = arguments.validate_range("timeout", self.timeout, 0, 1e9)
        for name, value in validated.items():
            object.__setattr__(self, name, value)


class Limiter:
    """Admits and counts calls. All methods except `call` run on the worker thread."""

    def __init__(self, limit: RateLimit, worker: Worker) -> None:
        self._limit, self._worker = limit, worker
        self._counts: dict[Operation, int] = {"add": 0, "sample": 0}
        # The references are weak, so a call that has timed out or been interrupted leaves nothing.
        self._waiters: dict[Operation, weakref.WeakSet[threading.Lock]] = {
            operation: weakref.WeakSet() for operation in self._counts
        }

    def call(
        self, operation: Operation, step_count: int, function: Callable[..., Any], *args: Any
    ) -> Any:
        """Blocks until the limit admits `operation`, and then runs `function` on the worker.

        One task admits, runs and counts the call, so a call that blocks or fails is not counted.
        """
        timeout, start = self._limit.timeout, time.monotonic()
        while True:
            waiter, result = self._worker.call(self._try_run, operation, step_count, function, args)
            if waiter is None:
                return result
            remaining = -1 if timeout is None else max(start + timeout - time.monotonic(), 0)
            if not waiter.acquire(timeout=remaining):
                raise TimeoutError(self._describe_timeout(operation))

    def reset_counts(self, size: int) -> None:
        """Restarts for a buffer of `size` steps, which count only towards `min_size`."""
        self._counts = {"add": min(size, self._limit.min_size), "sample": 0}
        self.wake_waiters(is_closing=False)

    def wake_waiters(self, *, is_closing: bool) -> None:
        """Wakes the blocked calls that the limit now admits, or all of them if `is_closing`."""
        for operation, waiters in self._waiters.items():
            if waiters and (is_closing or self._is_admitted(operation)):
                for waiter in list(waiters):
                    waiter.release()
                waiters.clear()

    def _try_run(
        self, operation: Operation, step_count: int, function: Callable[..., Any], args: Any
    ) -> tuple[threading.Lock | None, Any]:
        """Returns `(None, result)`, or `(waiter, None)` if the caller must wait and retry."""
        if not self._is_admitted(operation):
            self._waiters[operation].add(waiter := create_waiter())
            return waiter, None
        result = function(*args)
        self._counts[operation] += step_count
        self.wake_waiters(is_closing=False)
        return None, result

    def _is_admitted(self, operation: Operation) -> bool:
        limit, counts = self._limit, self._counts
        sample_deficit = (counts["add"] - limit.min_size) * limit.ratio - counts["sample"]
        if operation == "add":
            return sample_deficit <= limit.tolerance
        return counts["add"] >= limit.min_size and sample_deficit >= -limit.tolerance

    def _describe_timeout(self, operation: Operation) -> str:
        limit, added, sampled = self._limit, self._counts["add"], self._counts["sample"]
        blocked, awaited = ("Adding", "learner") if operation == "add" else ("Sampling", "actors")
        if added < limit.min_size:
            reason = f"{added:,} of min_size={limit.min_size:,} steps have been added"
        else:
            reason = (
                f"{sampled:,} steps were sampled and {added:,} added, with ratio={limit.ratio:g}, "
                f"min_size={limit.min_size:,} and tolerance={limit.tolerance:g}"
            )
        return (
            f"{blocked} waited {limit.timeout:g} s for the {awaited}: {reason}. Check that the "
            "other threads are still running, or increase timeout."
        )
