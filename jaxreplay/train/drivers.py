"""The ways to run a `Learner`: in compiled loops, or from Python between environment steps.

A vector step is one step of every environment. Every compiled function here maps over all runs and
devices, and donates its first argument.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax

import jaxreplay as replay
from jaxreplay import backend
from jaxreplay._utils.randomness import fold_in_axis_index
from jaxreplay.train import checkpoints
from jaxreplay.train.adapters.gymnasium import GymnasiumAdapter
from jaxreplay.train.adapters.gymnax import GymnaxAdapter
from jaxreplay.train.agents import get_beta_schedule
from jaxreplay.train.environments import make_env
from jaxreplay.train.errors import UsageError
from jaxreplay.train.layout import Layout
from jaxreplay.train.learner import Learner, RunState
from jaxreplay.train.runs import Run, derive_env_seed, derive_key
from jaxreplay.train.settings import Settings
from jaxreplay.types import PyTree, Transition

# Limits on one call of `advance`. Ctrl-C and the progress bar wait for a compiled call to return.
_MAX_VECTOR_STEPS = 64
_MAX_UPDATES = 256
# How many updates from a `HostBuffer` may be running before their priorities are written back.
_MAX_PENDING_UPDATES = 4


class Driver:
    """Creates, advances and restores the state of all runs."""

    def __init__(self, learner: Learner, runs: list[Run]) -> None:
        self.learner, self.layout, self.runs = learner, learner.layout, runs
        layout = self.layout
        self.specs = specs = RunState(layout.per_run, layout.per_env, layout.per_env)  # type: ignore[arg-type]
        self.collect_metrics = layout.jit(
            learner.collect_metrics, (specs,), (specs, layout.per_run)
        )
        self._seeds = layout.stack_runs([np.int32(run.seed) for run in runs])
        self._swept = layout.stack_runs([run.pack_swept_values() for run in runs])
        # An accelerator would send the condition of such a loop to the host at every iteration.
        self._uses_dynamic_loops = backend.supports_cheap_branching(layout.mesh.devices.flat[0])
        self._run_updates = layout.jit(
            learner.run_updates, (specs, layout.constant, layout.constant), specs
        )
        self._run_update = layout.jit(learner.run_update, (specs, layout.constant), specs)

    def init(self) -> RunState:
        """Returns the state before the first step."""
        raise NotImplementedError

    def advance(self, state: RunState, start: int, limit: int) -> tuple[RunState, int]:
        """Runs a short chunk of vector steps from `start`. Returns its end, at most `limit`."""
        stop = min(start + self._count_steps_per_chunk(), limit)
        return self._run_vector_steps(state, start, stop), stop

    @contextlib.contextmanager
    def open_state(
        self, like: RunState, root: Path, step: int, storage_directory: Path
    ) -> Iterator[RunState]:
        """Yields a new state, or that of the checkpoint at `step`.

        Args:
          like: The result of `describe_state`.
          root: The directory of the checkpoints.
          step: 0 for a new run.
          storage_directory: Where a buffer on disk stores its observations until the block ends.
        """
        if step:
            state = checkpoints.load_checkpoint(root, step, like)
            yield self._prepare_resume(state, step // self.learner.settings.num_envs)
        else:
            yield self.init()

    def describe_state(self) -> RunState:
        """Returns the state's shapes and shardings, and allocates nothing."""
        return jax.tree.map(
            lambda sharding, part: jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part
            ),
            self.layout.make_shardings(self.specs),
            self._get_state_shapes(),
        )

    def close(self) -> None:
        """Closes the environments."""

    def _get_state_shapes(self) -> RunState:
        return jax.eval_shape(self.init)

    def _prepare_resume(self, state: RunState, vector_step: int) -> RunState:
        return state

    def _run_vector_steps(self, state: RunState, start: int, stop: int) -> RunState:
        raise NotImplementedError

    def _count_steps_per_chunk(self) -> int:
        s = self.learner.settings
        affordable = _MAX_UPDATES * s.steps_per_update // (s.num_envs * s.gradient_steps)
        return max(1, min(affordable, _MAX_VECTOR_STEPS))

    def _list_updates(self, start: int, stop: int) -> range:
        """Returns the indices of the updates that belong to the vector steps `[start, stop)`."""
        return range(*map(self.learner.count_updates_before, (start, stop)))

    def _dispatch_updates(self, state: RunState, vector_step: int) -> RunState:
        """Dispatches a vector step's updates. One compiled program serves every count."""
        updates = self._list_updates(vector_step, vector_step + 1)
        if updates and self._uses_dynamic_loops:
            return self._run_updates(state, np.int32(updates.start), np.int32(len(updates)))
        for update_index in updates:
            state = self._run_update(state, np.int32(update_index))
        return state


class CompiledDriver(Driver):
    """For gymnax: acting, adding, sampling and learning are compiled together.

    A CPU runs any range of vector steps in `run_loop`. An accelerator needs static trip counts, so
    it scans over a fixed number of periods. A period is the vector steps from one round of updates
    to the next, and then the updates. Vector steps that fit no scan, such as those of the warm-up
    and those just before an evaluation, are dispatched singly.
    """

    def __init__(self, learner: Learner, runs: list[Run], env: GymnaxAdapter) -> None:
        super().__init__(learner, runs)
        self._env, layout, s = env, self.layout, learner.settings
        self._init = layout.jit(self._init_run, (layout.per_run,) * 2, self.specs, donate=False)
        self.run_loop = layout.jit(
            self._run_dynamic_loop, (self.specs, layout.constant, layout.constant), self.specs
        )
        self.get_scan = functools.cache(self._compile_periods)
        self._period_length = max(1, s.steps_per_update // s.num_envs)
        self._period_updates = max(1, s.num_envs // s.steps_per_update) * s.gradient_steps
        self._period_count = min(
            _MAX_VECTOR_STEPS // self._period_length, _MAX_UPDATES // self._period_updates
        )
        if s.num_envs % s.steps_per_update and s.steps_per_update % s.num_envs:
            self._period_count = 0  # The periods differ from each other, so none is scanned.

    def init(self) -> RunState:
        return self._init(self._seeds, self._swept)

    def advance(self, state: RunState, start: int, limit: int) -> tuple[RunState, int]:
        if self._uses_dynamic_loops:
            return super().advance(state, start, limit)
        if self._fits_scan(start, limit):
            length, count = self._period_length, self._period_count
            scan = self.get_scan(self._period_updates, length, count)
            return scan(state, np.int32(start)), start + length * count
        for vector_step in range(start, min(start + self._count_steps_per_chunk(), limit)):
            state = self._dispatch_updates(
                self.get_scan(0)(state, np.int32(vector_step)), vector_step
            )
            if self._fits_scan(vector_step + 1, limit):
                break
        return state, vector_step + 1

    def _fits_scan(self, start: int, limit: int) -> bool:
        s = self.learner.settings
        return (
            self._period_count > 0
            and start * s.num_envs >= s.warmup_steps
            and not self._list_updates(start, start + self._period_length - 1)
            and start + self._period_length * self._period_count <= limit
        )

    def _run_vector_steps(self, state: RunState, start: int, stop: int) -> RunState:
        return self.run_loop(state, np.int32(start), np.int32(stop))

    def _init_run(self, seed: Array, swept: Array) -> RunState:
        key = fold_in_axis_index(derive_key(seed, "reset", 0), self.layout.axis_name)
        envs = self._env.reset(key, self.learner.num_envs)
        return self.learner.init(seed, swept, envs.obs, envs)

    def _collect_step(self, vector_step: Array, state: RunState) -> RunState:
        state, (action, carry) = self.learner.act(state, vector_step)
        key = fold_in_axis_index(
            derive_key(state.shared.seed, "env", vector_step), self.layout.axis_name
        )
        envs, step = self._env.step(state.actors.env, key, action)
        state = state.replace(actors=state.actors.replace(env=envs))
        return self.learner.store_step(state, step.replace(extras=carry), envs.obs)

    def _run_dynamic_loop(self, state: RunState, start: Array, stop: Array) -> RunState:
        def run_vector_step(vector_step: Array, state: RunState) -> RunState:
            first, end = map(self.learner.count_updates_before, (vector_step, vector_step + 1))
            state = self._collect_step(vector_step, state)
            return self.learner.run_updates(state, first, end - first)

        return lax.fori_loop(start, stop, run_vector_step, state)

    def _compile_periods(self, update_count: int, length: int = 1, period_count: int = 1) -> Any:
        """Returns `fn(state, start)`, which runs `period_count` periods of `length` vector steps.

        Each period ends with `update_count` updates. `fori_loop` with static bounds is a `scan`.
        """

        def run_period(start: Array, state: RunState) -> RunState:
            state = lax.fori_loop(0, length, lambda i, x: self._collect_step(start + i, x), state)
            if not update_count:
                return state
            first = self.learner.count_updates_before(start)
            return self.learner.run_updates(state, first, update_count)

        def run_periods(state: RunState, start: Array) -> RunState:
            return lax.fori_loop(
                0, period_count, lambda i, x: run_period(start + i * length, x), state
            )

        return self.layout.jit(run_periods, (self.specs, self.layout.constant), self.specs)


class PythonDriver(Driver):
    """For Gymnasium and Atari. Each process steps its shard of every run's environments.

    A vector step's updates are dispatched before its environment step, and run while the host
    steps the environments. They therefore sample only from earlier vector steps.
    """

    def __init__(self, learner: Learner, runs: list[Run], envs: list[GymnasiumAdapter]) -> None:
        super().__init__(learner, runs)
        self.envs = envs
        layout, specs = self.layout, self.specs
        per_run, per_env = layout.per_run, layout.per_env

        def restart_episodes(state: RunState, obs: PyTree) -> RunState:
            buffer = None if state.buffer is None else replay.end_episodes(state.buffer)
            return state.replace(actors=learner.start_episodes(obs), buffer=buffer)

        self._init = layout.jit(learner.init, (per_run, per_run, per_env), specs, donate=False)
        self._restart_episodes = layout.jit(restart_episodes, (specs, per_env), specs)
        self._act = layout.jit(learner.act, (specs, layout.constant), (specs, per_env))
        self._store_step = layout.jit(learner.store_step, (specs, per_env, per_env), specs)

    def init(self) -> RunState:
        return self._init(self._seeds, self._swept, self._reset_envs(0))

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _get_state_shapes(self) -> RunState:
        return jax.eval_shape(self._init, self._seeds, self._swept, self._reset_envs(0))

    def _prepare_resume(self, state: RunState, vector_step: int) -> RunState:
        # A checkpoint lacks the state of a Python environment, so the running episodes end here.
        return self._restart_episodes(state, self._reset_envs(vector_step))

    def _run_vector_steps(self, state: RunState, start: int, stop: int) -> RunState:
        for vector_step in range(start, stop):
            state, (action, carry) = self._act(state, np.int32(vector_step))
            local_actions = self.layout.to_local(action)
            if vector_step:
                state = self._dispatch_updates(state, vector_step)
            step, obs = self.layout.from_local(
                [
                    (env.step(env_action)[0].replace(action=None), env.obs)
                    for env, env_action in zip(self.envs, local_actions, strict=True)
                ]
            )
            state = self._store_step(state, step.replace(action=action, extras=carry), obs)
            if not vector_step:  # The buffer was empty until now.
                state = self._dispatch_updates(state, vector_step)
        return state

    def _reset_envs(self, vector_step: int) -> PyTree:
        return self.layout.from_local(
            [
                env.reset(derive_env_seed(run.seed, "reset", vector_step, jax.process_index()))
                for env, run in zip(self.envs, self.runs, strict=True)
            ]
        )


class HostDriver(PythonDriver):
    """For one run whose buffer is a `HostBuffer`. Batches are copied to the network's devices.

    Reading an update's priorities waits for that update. So up to `_MAX_PENDING_UPDATES` updates
    are dispatched first, and the last of them are read after the environment step.
    """

    def __init__(self, learner: Learner, runs: list[Run], envs: list[GymnasiumAdapter]) -> None:
        super().__init__(learner, runs, envs)
        layout, per_run, per_env = self.layout, self.layout.per_run, self.layout.per_env
        self._buffer: replay.HostBuffer  # Set by `open_state`, and never part of a jitted call.
        self._pending_priorities: collections.deque[tuple[replay.Index, Array]]
        update_actors = layout.jit(learner.update_actors, (per_env,) * 3, per_env)
        collect_device_metrics = self.collect_metrics

        def store_step(state: RunState, step: Transition, obs: PyTree) -> RunState:
            actors = update_actors(state.actors, step.replace(obs=None, next_obs=None), obs)
            self._write_priorities(keep=0)
            self._buffer.add(step)
            return state.replace(actors=actors)

        def collect_metrics(state: RunState) -> tuple[RunState, PyTree]:
            state, metrics = collect_device_metrics(state.replace(buffer=None))
            steps_stored = np.int32(self._buffer.size())
            return state.replace(buffer=self._buffer), metrics | {"steps_stored": steps_stored}

        self._store_step, self.collect_metrics = store_step, collect_metrics
        self._learn_from_batch = layout.jit(
            learner.learn_from_batch, (per_run, layout.constant, per_env), (per_run, per_env)
        )
        self._sampler = learner.get_sampler(self._swept)
        self._beta_schedule = np.transpose(get_beta_schedule(learner.get_run_settings(self._swept)))

    @contextlib.contextmanager
    def open_state(
        self, like: RunState, root: Path, step: int, storage_directory: Path
    ) -> Iterator[RunState]:
        with (
            super().open_state(like, root, step, storage_directory) as state,
            self._open_buffer(root, step, storage_directory) as buffer,
        ):
            self._buffer, self._pending_priorities = buffer, collections.deque()
            buffer.end_episodes()
            yield state.replace(buffer=buffer)

    def _run_vector_steps(self, state: RunState, start: int, stop: int) -> RunState:
        state = super()._run_vector_steps(state.replace(buffer=None), start, stop)
        self._write_priorities(keep=0)
        return state.replace(buffer=self._buffer)

    def _dispatch_updates(self, state: RunState, vector_step: int) -> RunState:
        s, shared, (name, options) = self.learner.settings, state.shared, self._sampler
        # Computed on the host, because reading the agent's step counter would wait for the device.
        beta = float(np.interp((vector_step + 1) * s.num_envs, *self._beta_schedule))
        for update_index in self._list_updates(vector_step, vector_step + 1):
            self._write_priorities(keep=_MAX_PENDING_UPDATES - 1)
            batch = getattr(self._buffer, name)(s.batch_size, beta=beta, **options)
            shared, priority = self._learn_from_batch(shared, np.int32(update_index), batch)
            self._pending_priorities.append((batch.index, priority))
        return state.replace(shared=shared)

    def _write_priorities(self, keep: int) -> None:
        """Writes pending priorities to the buffer, oldest first, until at most `keep` remain."""
        while len(self._pending_priorities) > keep:
            self._buffer.update_priorities(*self._pending_priorities.popleft())

    def _open_buffer(self, root: Path, step: int, storage_directory: Path) -> replay.HostBuffer:
        s = self.learner.settings
        options = self.learner.get_buffer_options(s.num_envs, self._swept)
        host_options: dict[str, Any] = {
            "seed": derive_env_seed(s.seed, "learn", step),
            "prefetch": s.prefetch,
            "batch_device": self.layout.make_shardings(self.layout.per_env) if s.prefetch else None,
        }

        def load_buffer(path: Path) -> replay.HostBuffer:
            if s.storage == "host":  # Loading into an empty buffer would double the memory.
                like = jax.eval_shape(lambda: replay.init(**options))
                state = replay.load(path, like, device="cpu")
                return replay.HostBuffer.from_state(state, donate=True, **host_options)
            with contextlib.ExitStack() as stack:
                (buffer := stack.enter_context(create_buffer())).load(path)
                stack.pop_all()
            return buffer

        def create_buffer() -> replay.HostBuffer:
            directory = storage_directory if s.storage == "disk" else None
            try:
                return replay.HostBuffer(**options, **host_options, directory=directory)
            except (OSError, ValueError) as error:
                raise UsageError(str(error)) from error

        return checkpoints.load_buffer(root, step, load_buffer) if step else create_buffer()


def make_driver(settings: Settings, runs: list[Run], layout: Layout) -> Driver:
    """Returns the driver for the environment and the storage in `settings`."""
    local_env_count = settings.num_envs // jax.process_count()
    env = make_env(settings, local_env_count)
    learner = Learner(settings, env, layout)
    if isinstance(env, GymnaxAdapter):
        if settings.storage != "device":
            raise UsageError(
                f"--storage {settings.storage} is for gymnasium: and ALE/ games. {settings.env} is "
                "compiled together with its buffer, so use --storage device."
            )
        return CompiledDriver(learner, runs, env)
    envs: list[Any] = [env, *(make_env(settings, local_env_count) for _ in runs[1:])]
    return (PythonDriver if settings.storage == "device" else HostDriver)(learner, runs, envs)
