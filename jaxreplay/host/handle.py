"""`HostBuffer`: the public methods. Each validates its arguments, and commits one call."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.typing import ArrayLike

from jaxreplay._utils import arguments, devices, filesystem
from jaxreplay.buffer import observations
from jaxreplay.buffer.state import (
    State,
    capacity,
    copy_to_state_device,
    validate_concrete,
    validate_single_buffer,
)
from jaxreplay.host import calls, disk, storage
from jaxreplay.host.engine import Engine, WriteCall
from jaxreplay.host.limiter import Limiter, RateLimit
from jaxreplay.host.prefetch import Prefetcher
from jaxreplay.host.worker import Worker
from jaxreplay.inspection import statistics
from jaxreplay.sampling import episodes, hindsight, items, sequences, transitions
from jaxreplay.types import Batch, BatchSize, Episodes, Index, Items, PyTree, Sequences, Transition
from jaxreplay.writing import create, updates

PathLike = str | os.PathLike[str]

# A larger write is not deferred, so that its own call reports a failed allocation.
_MAX_DEFERRED_BYTES = 2**23


class HostBuffer:
    """A thread-safe handle on one buffer, for loops in Python.

    Its methods take the arguments of the functions of the same names, without state and key. Each
    call validates and copies its inputs, and is atomic, even if it is interrupted. Writes are
    deferred and run in order, many in one dispatch. Batches are NumPy arrays, which may be
    read-only.

    Args:
      example: As in `init`.
      capacity: As in `init`.
      seed: Seeds the draws.
      prefetch: How many batches may be drawn ahead. A batch then reflects every write before the
        `prefetch`-th preceding sampling call, and may have that call's `beta`. With 0 it reflects
        every earlier write.
      directory: Stores the observations in memory-mapped files in this directory. They are deleted
        with the handle: use `save` to keep the data.
      rate_limit: Maintains the ratio of sampled to added steps.
      batch_device: A device or a sharding, on which batches are returned as JAX arrays. With
        `prefetch` they are transferred in the background.
      **options: For `init`, except `sharding`. The default `device` is the CPU.

    Examples:
      >>> with replay.HostBuffer(example, 100) as buffer:
      ...     buffer.add(steps)
      ...     batch = buffer.sample(5, n_step=3, gamma=0.5)
      ...     buffer.update_priorities(batch.index, batch.reward)
      ...     replay.priorities(buffer.state).tolist()
      [2.75, 3.5, 3.0, 6.5, 5.0]
    """

    def __init__(
        self,
        example: Transition,
        capacity: float,
        *,
        seed: int = 0,
        prefetch: int = 0,
        directory: PathLike | None = None,
        rate_limit: RateLimit | None = None,
        batch_device: Any = None,
        **options: Any,
    ) -> None:
        if options.get("sharding") is not None:
            raise ValueError(
                "HostBuffer is stored on one device, so it does not take sharding. To split its "
                "batches over devices, pass the sharding as batch_device."
            )
        device = options.pop("device", None)
        if device is None and jax.default_backend() != "cpu":
            device = "cpu"
        device = devices.resolve_device(device)
        if directory is None:
            state = create.init(example, capacity, device=device, **options)
        else:
            state = create.init_without_rings(example, capacity, device, options)
        self._open(state, seed, prefetch, directory, rate_limit, batch_device)

    @classmethod
    def from_state(
        cls,
        state: State,
        *,
        donate: bool = False,
        seed: int = 0,
        prefetch: int = 0,
        directory: PathLike | None = None,
        rate_limit: RateLimit | None = None,
        batch_device: Any = None,
    ) -> Self:
        """Returns a handle on a copy of a buffer, on its device. It may hold plain items.

        With `donate`, the state is donated instead of copied. The other arguments are as in the
        constructor.

        Examples:
          >>> replay.HostBuffer.from_state(state).size()
          5
        """
        validate_concrete(state, "HostBuffer.from_state")
        validate_single_buffer(state)
        if directory is not None and state.config.holds_items:
            raise TypeError(
                "directory stores observations on disk, but state holds plain items, which have "
                "none. Omit directory, or store the large arrays as a transition's obs."
            )
        owned = state if directory is None else observations.without_rings(state)
        owned = (
            owned
            if arguments.validate_flag("donate", donate)
            else copy_to_state_device(owned, owned)
        )
        handle = cls.__new__(cls)
        handle._open(owned, seed, prefetch, directory, rate_limit, batch_device, state)
        return handle

    def _open(
        self,
        state: State,
        seed: int,
        prefetch: int,
        directory: PathLike | None,
        limit: RateLimit | None,
        batch_device: Any,
        source: State | None = None,
    ) -> None:
        """Takes ownership of `state`. With a `directory`, copies `source`'s observations there."""
        seed, prefetch = (
            arguments.validate_integer("seed", seed, 0),
            arguments.validate_integer("prefetch", prefetch, 0),
        )
        if not isinstance(batch_device, jax.sharding.Sharding | None):
            batch_device = devices.as_device("batch_device", batch_device)
        if not isinstance(limit, RateLimit | None):
            raise TypeError(f"rate_limit must be a jaxreplay.RateLimit, but got {limit!r}.")
        if limit is not None and limit.min_size > capacity(state):
            raise ValueError(
                f"rate_limit has min_size={limit.min_size:,}, but capacity is only "
                f"{capacity(state):,}. Lower min_size, or increase capacity."
            )
        self._config = state.config
        self._directory = None
        with contextlib.ExitStack() as resources:
            external = None
            if directory is not None:
                self._directory = filesystem.to_local_path(directory).absolute()
                disk.acquire_directory(self._directory, resources)
                external = disk.DiskStorage(self._directory, state.config)
                if source is not None:
                    storage.copy_rings(external, source)
                    state = storage.restore_newest_observations(external, state)
            self._engine = engine = Engine(state, external)
            self._worker = worker = Worker(engine.pending_writes)
            # If the handle is never closed, its thread ends when it is garbage-collected. At exit
            # the thread must go on, because an `atexit` handler may still call `save`.
            stop_thread = functools.partial(worker.close, engine.release_resources, wait=False)
            weakref.finalize(self, stop_thread).atexit = False
            self._parser = calls.CallParser(state.config, engine, worker)
            self._prefetcher = Prefetcher(engine, worker, seed, prefetch, batch_device)
            self._limiter = None if limit is None else Limiter(limit, worker)
            worker.call(self._replace_contents, Engine.get_size)
            self._unlock_directory = weakref.finalize(self, resources.pop_all().close)

    def add(
        self,
        transition: Transition | PyTree,
        *,
        priority: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        env: int | None = None,
    ) -> None:
        """Adds one step or a chunk. Each actor thread passes its own `env`."""
        write = self._parser.parse_add(transition, priority, mask, env)
        if self._limiter is None:
            self._commit_write(write)
        else:
            self._limiter.call("add", write.step_count, self._apply_write, write)

    def update_priorities(self, index: Index, priority: ArrayLike) -> None:
        """Sets the priorities of the steps at `index`. The rate limit never blocks this."""
        write = self._parser.parse_priority_update(index, priority)
        if self._config.prioritized:
            self._commit_write(write)
        else:
            self._worker.validate_open()

    def sample(self, batch_size: BatchSize, **options: Any) -> Batch:
        """Draws n-step transitions."""
        batch: Batch = self._sample(transitions.sample, batch_size, options)
        return batch

    def sample_sequences(self, batch_size: BatchSize, length: int, **options: Any) -> Sequences:
        """Draws sequences of consecutive steps."""
        options["length"] = length = arguments.validate_integer("length", length)
        batch: Sequences = self._sample(sequences.sample_sequences, batch_size, options, length)
        return batch

    def sample_episodes(self, batch_size: BatchSize, max_length: int, **options: Any) -> Episodes:
        """Draws complete episodes."""
        options["max_length"] = length = arguments.validate_integer("max_length", max_length)
        batch: Episodes = self._sample(episodes.sample_episodes, batch_size, options, length)
        return batch

    def sample_hindsight(
        self, batch_size: BatchSize, goals: hindsight.Goals, **options: Any
    ) -> Batch:
        """Draws transitions and relabels their goals. This does not work with `directory`."""
        if self._config.external_obs:
            raise ValueError(
                "sample_hindsight reads observations in compiled code, but these are stored on "
                "disk. Omit directory, or relabel the result of sample_sequences yourself."
            )
        options["goals"] = goals
        batch: Batch = self._sample(hindsight.sample_hindsight, batch_size, options)
        return batch

    def sample_items(self, batch_size: BatchSize, **options: Any) -> Items:
        """Draws plain items, from a handle that `from_state` created for a buffer of items."""
        batch: Items = self._sample(items.sample_items, batch_size, options)
        return batch

    def get(self, index: Index, **options: Any) -> Batch:
        """Returns the steps at `index` after all earlier writes. The rate limit ignores this."""
        call = self._parser.parse_read(transitions.get, None, options | {"index": index})
        batch: Batch = self._worker.call(self._prefetcher.draw_batches, call, 0.0)[0]
        return batch

    def end_episodes(self, mask: ArrayLike | None = None) -> None:
        """Interrupts the running episode of some environments, by default of all."""
        self._update_state(updates.end_episodes, mask)

    def update_extras(self, index: Index, extras: PyTree) -> None:
        """Replaces the `extras` of the steps at `index`."""
        self._update_state(updates.update_extras, index, extras)

    def update_rewards(self, index: Index, reward: PyTree) -> None:
        """Replaces the rewards of the steps at `index`."""
        self._update_state(updates.update_rewards, index, reward)

    def set_alpha(self, alpha: float) -> None:
        """Sets the exponent of all priorities."""
        self._update_state(updates.set_alpha, alpha)

    def reset_default_priority(self) -> None:
        """Sets the default priority to the largest one stored."""
        self._update_state(updates.reset_default_priority)

    def clear(self) -> None:
        """Removes all steps and all prefetched batches, and restarts the rate limit."""
        self._commit_replacement(_clear_engine)

    def size(self) -> int:
        """Returns the number of stored steps, as `len` does."""
        return self._worker.call(self._engine.get_size)

    def stats(self) -> statistics.Stats:
        """Returns the counters, and warns of signs that `add` is being misused."""
        return self._worker.call(lambda: statistics.stats(self._engine.get_state()))

    @property
    def state(self) -> State:
        """A copy of the buffer, for the pure functions. It includes the observations on disk."""
        return self._worker.call(self._engine.copy_state)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes an ordinary checkpoint, without a copy in memory. Safe in a signal handler."""
        self._worker.call(self._engine.save_checkpoint, path, overwrite)

    def load(self, path: PathLike) -> None:
        """Replaces the contents by those of any checkpoint with the same configuration.

        A load that fails changes nothing, so it needs space for both the old and the new contents,
        except for the files of an empty buffer. It restarts the rate limit.
        """
        self._commit_replacement(lambda engine: engine.load_checkpoint(path))

    def close(self) -> None:
        """Frees the buffer, its files and its programs. Later calls raise `ClosedError`."""
        self._prefetcher.discard_batches()
        self._worker.close(self._release_resources, wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.size()

    def __bool__(self) -> bool:
        """A handle is true even if it is empty, so `if buffer:` only tells it from `None`."""
        return True

    def __repr__(self) -> str:
        location = "" if self._directory is None else f", observations in {self._directory}"
        status = ", closed" * self._worker.is_closed
        return f"<HostBuffer of capacity {self._config.capacity:,}{location}{status}>"

    def _sample(self, sampler: Any, batch_size: BatchSize, options: Any, length: int = 1) -> Any:
        beta = options.pop("beta") if "beta" in options else sampler.__kwdefaults__["beta"]
        beta = arguments.validate_range("beta", beta, 0)
        call = self._parser.parse_read(sampler, batch_size, options)
        reserve_batch = self._prefetcher.reserve_batch
        if self._limiter is None:
            return reserve_batch(call, beta)()
        return self._limiter.call("sample", call.row_count * length, reserve_batch, call, beta)()

    def _commit_write(self, write: WriteCall) -> None:
        if self._can_defer(write):
            self._worker.defer(write)
        else:
            self._worker.call(self._apply_write, write)

    def _can_defer(self, write: WriteCall) -> bool:
        signature = write.signature
        is_small = signature.separate_bytes <= _MAX_DEFERRED_BYTES
        return is_small and self._worker.queue_length < 2 * signature.max_rows

    def _update_state(self, function: Callable[..., State], *args: Any) -> None:
        """Applies a pure function to the state, after the deferred writes."""
        self._worker.call(self._engine.run_update, function, calls.copy_to_host(args))

    def _commit_replacement(self, replace: Callable[[Engine], int]) -> None:
        # If this call is interrupted after its commit, the next must not find an old batch.
        self._prefetcher.discard_batches()
        self._worker.call(self._replace_contents, replace)

    # The remaining methods run on the worker thread.

    def _apply_write(self, write: WriteCall) -> None:
        if write.signature.separate_bytes > _MAX_DEFERRED_BYTES:
            self._engine.run_write(write)
            return
        if not self._can_defer(write):
            self._engine.flush_writes()
        self._engine.pending_writes.append(write)

    def _replace_contents(self, replace: Callable[[Engine], int]) -> None:
        """Runs `replace`, which returns the new size, and resets what depends on the contents."""
        size = replace(self._engine)
        self._prefetcher.discard_batches()
        if self._limiter is not None:
            self._limiter.reset_counts(size)

    def _release_resources(self) -> None:
        if self._limiter is not None:
            self._limiter.wake_waiters(is_closing=True)
        self._prefetcher.discard_batches()
        self._parser.clear_caches()
        self._engine.release_resources()
        self._unlock_directory()


def _clear_engine(engine: Engine) -> int:
    engine.run_update(updates.clear, ())
    return 0
