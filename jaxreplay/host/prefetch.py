"""Draws batches, on demand or ahead of their calls, and transfers them to the learner's device."""

import collections
import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.host.calls import ReadCall
from jaxreplay.host.engine import Engine
from jaxreplay.host.worker import Task, Worker


class _Prefetched(NamedTuple):
    call_number: int  # Of the sampling call that started the draw.
    task: Task[list[Any]]
    batch_index: int  # In the task's result.


class Prefetcher:
    """Serves each sampling call a batch whose draw started at most `depth` calls ago.

    Each draw has a fixed position in the worker's log, so timing never changes a result. A calling
    thread takes a prefetched batch without the worker: an interrupt there can only discard batches.
    """

    def __init__(self, engine: Engine, worker: Worker, seed: int, depth: int, device: Any) -> None:
        self._engine, self._worker, self._depth, self._device = engine, worker, depth, device
        self._random = random.Random(seed)
        self._key_bytes = self._random.randbytes(8)
        # One dispatch draws half of the batches, so that it runs while the other half is served.
        self._group_size = -(-depth // 2)
        self._call_numbers = itertools.count()
        self._queues: dict[Any, collections.deque[_Prefetched]] = {}  # By `ReadCall.cache_key`.

    def reserve_batch(self, call: ReadCall, beta: float) -> Callable[[], Any]:
        """Assigns a batch to `call`, and returns a function that waits for it."""
        if not self._depth:
            batch = self._worker.call(self.draw_batches, call, beta)[0]
            return lambda: batch
        self._worker.validate_open()
        call_number = next(self._call_numbers)
        queue = self._queues.get(call.cache_key, collections.deque())
        try:
            while (entry := queue.popleft()).call_number < call_number - self._depth:
                pass
        except IndexError:
            batch = self._worker.call(self._start_queue, call, beta, call_number)
            return lambda: batch
        self._refill_queue(queue, call, beta, call_number)
        return functools.partial(self._wait_for_batch, entry, call, beta)

    def discard_batches(self) -> None:
        self._queues = {}

    def draw_batches(self, call: ReadCall, beta: float, batch_count: int = 1) -> list[Any]:
        """Draws on the worker thread. A draw that fails does not consume the key."""
        leaves = [np.frombuffer(self._key_bytes, np.uint32), np.float32(beta), *call.leaves]
        batches = self._engine.run_read(call.spec, batch_count, leaves)
        if self._device is not None:
            batches = jax.device_put(batches, self._device)
        self._key_bytes = self._random.randbytes(8)
        return batches

    def _start_queue(self, call: ReadCall, beta: float, call_number: int) -> Any:
        """Returns a new batch, and starts prefetching for `call`. Runs on the worker thread."""
        if self._engine.is_empty:  # Later calls must not get batches of invalid rows.
            return self.draw_batches(call, beta)[0]
        batches = self.draw_batches(call, beta, self._group_size)
        task = Task(lambda: batches, ())
        task.run(is_cancelled=False)
        queue = collections.deque(_Prefetched(call_number, task, i) for i in range(1, len(batches)))
        self._refill_queue(queue, call, beta, call_number)
        oldest_valid = call_number - self._depth
        self._queues = {
            key: other
            for key, other in self._queues.items()
            if any(entry.call_number >= oldest_valid for entry in other.copy())
        } | {call.cache_key: queue}
        return batches[0]

    def _refill_queue(
        self, queue: collections.deque[_Prefetched], call: ReadCall, beta: float, call_number: int
    ) -> None:
        if len(queue) + self._group_size <= self._depth:
            task = self._worker.submit(self.draw_batches, call, beta, self._group_size)
            queue.extend([_Prefetched(call_number, task, i) for i in range(self._group_size)])

    def _wait_for_batch(self, entry: _Prefetched, call: ReadCall, beta: float) -> Any:
        if entry.task.wait_for_success():
            return entry.task.get_result()[entry.batch_index]
        # The cause of a background failure may have passed. If not, this raises it again.
        return self._worker.call(self.draw_batches, call, beta)[0]
