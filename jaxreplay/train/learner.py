"""The training logic for one run on one device, independent of the environment library.

A vector step is one step of every environment. The records' field names are checkpoint keys.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxreplay as replay
from jaxreplay import dqn
from jaxreplay._utils.records import Record
from jaxreplay.train.agents import make_agent, make_network
from jaxreplay.train.environments import Adapter
from jaxreplay.train.layout import Layout
from jaxreplay.train.runs import derive_key
from jaxreplay.train.settings import Settings, parse_sweep
from jaxreplay.types import PyTree, Transition

_LOGGED_STATISTICS = ("mean_value", "mean_target", "grad_norm")


class Shared(Record):
    """The part of a run that is replicated over the devices."""

    seed: Array
    swept: Array  # See `Run.pack_swept_values`.
    agent: dqn.AgentState  # Without its carry.
    loss_sum: Array  # This and `loss_count` accumulate since the last row of metrics.
    loss_count: Array
    logged: Array  # The sums of `_LOGGED_STATISTICS` over that interval, followed by their count.


class Actors(Record):
    """Per-environment state, `[E, ...]`."""

    view: View
    carry: Array | None
    env: PyTree  # A compiled environment's state.
    running_return: Array
    return_sum: Array  # This and `return_count` cover the episodes since the last row of metrics.
    return_count: Array


class RunState(Record):
    """The complete state of a run. `actors` and `buffer` are sharded by environment.

    A buffer in host memory or on disk is a `HostBuffer`, and `None` within compiled functions.
    """

    shared: Shared
    actors: Actors
    buffer: Any


class Learner:
    """Pure functions over a `RunState`, for `Layout.jit`."""

    def __init__(self, settings: Settings, env: Adapter, layout: Layout) -> None:
        self.settings, self.layout = settings, layout
        self.net = make_network(settings, env)
        carry = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], self.net.initial_carry(1)))
        action = np.zeros(np.shape(self.net.num_actions), np.int32)
        self.example = env.example.replace(action=action, extras=carry)
        self.num_envs = settings.num_envs // layout.num_devices
        self._sweep = parse_sweep(settings)
        self._max_n_step = max(self._sweep.get("n_step", ()), default=None)

    def init(self, seed: Array, swept: Array, obs: PyTree, env: PyTree = None) -> RunState:
        """Returns a new run, given its environments' first observations."""
        actors = self.start_episodes(obs, env)
        agent = self._make_agent(swept).init(
            derive_key(seed, "init", 0),
            # Zeros, because parameters made from one device's observations would vary by device.
            jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), actors.view.obs),
        )
        buffer = None
        if self.settings.storage == "device":
            buffer = replay.init(**self.get_buffer_options(self.num_envs, swept))
        sums = (*jnp.zeros(2, jnp.float32), jnp.zeros(len(_LOGGED_STATISTICS) + 1, jnp.float32))
        shared = Shared(seed, swept, agent.replace(carry=None), *sums)
        return RunState(shared, actors, buffer)

    def get_buffer_options(self, num_envs: int, swept: Any) -> dict[str, Any]:
        """Returns the arguments of `replay.init` for a buffer of `num_envs` environments."""
        s = self.get_run_settings(swept)
        return {
            "example": self.example,
            "capacity": -(-s.capacity // s.num_envs) * num_envs,
            "num_envs": num_envs,
            "prioritized": s.prioritized,
            "alpha": s.alpha,
            "frame_stack": s.frame_stack,
            "min_mean_episode_length": s.min_mean_episode_length,
        }

    def start_episodes(self, obs: PyTree, env: PyTree = None) -> Actors:
        """Returns the actors of environments that were just reset."""
        view = update_view(None, obs, jnp.ones(self.num_envs, bool), self.settings.frame_stack)
        zeros = jnp.zeros((3, self.num_envs), jnp.float32)
        return Actors(view, self.net.initial_carry(self.num_envs), env, *zeros)

    def act(
        self, state: RunState, vector_step: Array
    ) -> tuple[RunState, tuple[Array, Array | None]]:
        """Returns the state, and the actions with the carry from which they were computed."""
        shared, actors = state.shared, state.actors
        agent, action = self._make_agent(shared.swept).act(
            shared.agent.replace(carry=actors.carry),
            # Reusing a key for `hold_exploration` steps repeats the random actions and the noise.
            derive_key(shared.seed, "act", vector_step // self.settings.hold_exploration),
            actors.view.obs,
            actors.view.is_first,
        )
        return state.replace(
            shared=shared.replace(agent=agent.replace(carry=None)),
            actors=actors.replace(carry=agent.carry),
        ), (action, actors.carry)

    def count_updates_before(self, vector_step: Any) -> Any:
        """Returns the number of updates before `vector_step`, which may be traced."""
        steps = vector_step * self.settings.num_envs - self.settings.warmup_steps
        return steps * (steps > 0) // self.settings.steps_per_update * self.settings.gradient_steps

    def store_step(self, state: RunState, step: Transition, obs: PyTree) -> RunState:
        """Adds a vector step to the buffer, and gives the actors their next observations."""
        return state.replace(
            actors=self.update_actors(state.actors, step, obs),
            buffer=replay.add(state.buffer, step, axis_name=self.layout.axis_name),
        )

    def run_updates(self, state: RunState, first_index: Array, count: Array | int) -> RunState:
        """Runs `count` updates.

        `count` must be the same for all runs, or `vmap` copies the buffers at every update.
        """
        rest = lax.fori_loop(
            0, count, lambda i, x: self.run_update(x, first_index + i), state.replace(actors=None)
        )
        return rest.replace(actors=state.actors)

    def run_update(self, state: RunState, update_index: Array) -> RunState:
        """Samples a batch, applies a gradient step, and updates the batch's priorities."""
        shared, buffer, axis_name = state.shared, state.buffer, self.layout.axis_name
        row_count = self.settings.batch_size // self.layout.num_devices
        name, options = self.get_sampler(shared.swept)
        options["beta"] = self._make_agent(shared.swept).beta_at(shared.agent)
        key = self._derive_update_keys(shared, update_index)[0]
        batch = getattr(replay, name)(buffer, key, row_count, axis_name=axis_name, **options)
        shared, priority = self.learn_from_batch(shared, update_index, batch)
        buffer = replay.update_priorities(buffer, batch.index, priority, axis_name=axis_name)
        return state.replace(shared=shared, buffer=buffer)

    def update_actors(self, actors: Actors, step: Transition, obs: PyTree) -> Actors:
        """Returns the actors after a step, of which only the reward and the flags are read."""
        ended, total = step.terminated | step.truncated, actors.running_return + step.reward
        return actors.replace(
            view=update_view(actors.view, obs, ended, self.settings.frame_stack),
            running_return=jnp.where(ended, 0, total),
            return_sum=actors.return_sum + jnp.where(ended, total, 0),
            return_count=actors.return_count + ended,
        )

    def collect_metrics(self, state: RunState) -> tuple[RunState, dict[str, Array]]:
        """Returns the state with its accumulators reset, and the metrics since the last call."""
        shared, actors, agent = state.shared, state.actors, self._make_agent(state.shared.swept)
        size = jnp.int32(0) if state.buffer is None else replay.size(state.buffer)
        returns, episodes, stored = self.layout.sum_over_devices(
            (actors.return_sum.sum(), actors.return_count.sum(), size)
        )
        metrics = {
            "train_return": returns / episodes,
            "loss": shared.loss_sum / shared.loss_count,
            "exploration": agent.epsilon_at(shared.agent),
            "updates": shared.agent.updates,
            "steps_stored": stored,
        } | dict(zip(_LOGGED_STATISTICS, shared.logged[:-1] / shared.logged[-1], strict=True))
        zero, zeros = jnp.zeros_like(shared.loss_sum), jnp.zeros_like(actors.return_sum)
        # A non-finite sum is kept: it marks the run as diverged in every later checkpoint.
        loss_sum = jnp.where(jnp.isfinite(shared.loss_sum), zero, shared.loss_sum)
        return state.replace(
            shared=shared.replace(
                loss_sum=loss_sum, loss_count=zero, logged=jnp.zeros_like(shared.logged)
            ),
            actors=actors.replace(return_sum=zeros, return_count=zeros),
        ), metrics

    def get_sampler(self, swept: Any) -> tuple[str, dict[str, Any]]:
        """Returns the name of the sampling function, and its keyword arguments."""
        s = self.get_run_settings(swept)
        if s.recurrent:
            return "sample_sequences", {"length": s.sequence_length, "burn_in": s.burn_in}
        return "sample", {"n_step": s.n_step, "gamma": s.gamma, "max_n_step": self._max_n_step}

    def learn_from_batch(
        self, shared: Shared, update_index: Array, batch: Any
    ) -> tuple[Shared, Array]:
        """Applies one gradient step, and returns the batch's new priorities."""
        s, agent = self.get_run_settings(shared.swept), self._make_agent(shared.swept)
        noise_key = self._derive_update_keys(shared, update_index)[1]
        options: dict[str, Any] = {
            "munchausen": dqn.Munchausen(s.munchausen) if s.munchausen else None
        }
        if s.recurrent:
            options |= {"carry": batch.steps.extras, "n_step": s.n_step, "gamma": s.gamma}
        agent_state, info = agent.update(shared.agent, batch, noise_key, **options)
        if s.recurrent:
            loss = info.loss.sum() / batch.loss_mask.sum()
            priority = replay.sequence_priority(info.priority, batch.loss_mask)
        else:
            loss, priority = info.loss.mean(), info.priority
        return shared.replace(
            agent=agent_state,
            loss_sum=shared.loss_sum + self.layout.sum_over_devices(loss) / self.layout.num_devices,
            loss_count=shared.loss_count + 1,
            logged=shared.logged
            + jnp.array([*(getattr(info, x) for x in _LOGGED_STATISTICS), 1], jnp.float32),
        ), priority

    def _derive_update_keys(self, shared: Shared, update_index: Array) -> Array:
        """Returns an update's key for sampling, and its key for noisy layers."""
        return jax.random.split(derive_key(shared.seed, "learn", update_index))

    def get_run_settings(self, swept: Any) -> Settings:
        """Returns the settings with one run's swept values, which may be traced."""
        values = {name: swept[i] if swept.ndim else swept for i, name in enumerate(self._sweep)}
        if "n_step" in values:
            values["n_step"] = values["n_step"].astype(jnp.int32)
        return dataclasses.replace(self.settings, **values)

    def _make_agent(self, swept: Array) -> dqn.Agent:
        return make_agent(self.get_run_settings(swept), self.net, self.layout.axis_name)


class View(Record):
    """The observations `[E, ...]` to act on (possibly stacked), and episode-start flags `[E]`."""

    obs: PyTree
    is_first: Array


def update_view(view: View | None, obs: PyTree, is_first: Array, frame_stack: int | None) -> View:
    """Returns the view after `obs`. `view` is the previous one, or None after a reset."""
    if frame_stack is None:
        return View(obs, is_first)
    if view is None:
        empty = jax.tree.map(lambda x: jnp.stack([jnp.zeros_like(x)] * frame_stack, axis=1), obs)
        view = View(empty, is_first)
    return View(replay.push_frame(view.obs, obs, is_first), is_first)
