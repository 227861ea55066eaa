"""Builds the frame stacks that a policy acts on, identical to those sampled later."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments
from jaxreplay._utils.arrays import select_tree
from jaxreplay.buffer import observations, steps
from jaxreplay.buffer.state import State, validate_single_buffer, validate_state
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling.fields import read_obs
from jaxreplay.types import PyTree


def push_frame(
    stack: PyTree, obs: PyTree, is_first: ArrayLike, padding: Literal["zeros", "repeat"] = "zeros"
) -> PyTree:
    """Appends a frame to a stack and drops the oldest. It needs no buffer.

    Args:
      stack: Leaves `[..., k, *frame]`, oldest frame first.
      obs: The new frame: leaves `[..., *frame]`.
      is_first: `[...]` whether it starts an episode, in which case all old frames are dropped.
      padding: What replaces them, like `stack_padding` in `init`.

    Examples:
      >>> stack = replay.push_frame(np.array([1, 2, 3]), 7, True)
      >>> stack.tolist(), replay.push_frame(stack, 8, False).tolist()
      ([0, 0, 7], [0, 7, 8])
    """
    arguments.validate_choice("padding", padding, ("zeros", "repeat"))
    spec = casting.infer_spec("stack", stack)
    frames = casting.cast_host_leaves("obs", spec, obs)
    return _push_frame(stack, frames, casting.cast_host_mask(is_first), padding)


@make_jit_decorator(3)
def _push_frame(stack: PyTree, frames: list[Array], is_first: Array, padding: str) -> PyTree:
    spec, axis, pushed = casting.infer_spec("stack", stack), is_first.ndim, []
    for leaf, previous, frame in zip(spec.leaves, jax.tree.leaves(stack), frames, strict=True):
        shape = previous.shape[:axis] + previous.shape[axis + 1 :]
        if previous.ndim <= axis or frame.shape != shape or is_first.shape != shape[:axis]:
            raise ValueError(
                f"stack{leaf.path} has shape {previous.shape}, obs{leaf.path} {frame.shape} and "
                f"is_first {is_first.shape}, but they must be [..., k, *frame], [..., *frame] and "
                "[...]. Pass is_first with one flag for each stack."
            )
        frame = jnp.expand_dims(casting.cast_device_leaf("obs", leaf, frame), axis)
        retained = jax.lax.slice_in_dim(previous, 1, None, axis=axis)
        fill = (
            jnp.broadcast_to(frame, retained.shape)
            if padding == "repeat"
            else jnp.zeros_like(retained)
        )
        pushed.append(jnp.concatenate([select_tree(is_first != 0, fill, retained), frame], axis))
    return spec.structure.unflatten(pushed)


def recent_obs(state: State, obs: PyTree) -> PyTree:
    """Returns the `obs` that `sample` will return for the step that starts at `obs`.

    With `frame_stack` it is a stack of frames. Every earlier step must have been added.

    Args:
      state: A buffer.
      obs: The current frame, with a leading axis `[E]` if the buffer has `num_envs`.

    Examples:
      >>> state = replay.add(replay.init(example, 100, frame_stack=4), steps)
      >>> replay.recent_obs(state, 12.0).tolist()
      [0.0, 10.0, 11.0, 12.0]
    """
    validate_state(state)
    return _build_recent_obs(state, casting.cast_host_leaves("obs", state.config.obs, obs))


@make_jit_decorator()
@backend.with_read_barrier
def _build_recent_obs(state: State, leaves: list[Array]) -> PyTree:
    validate_single_buffer(state, "steps")
    config, shape_reason = state.config, f"num_envs={state.config.num_envs}"
    frames = casting.cast_device_leaves("obs", config.obs, leaves, config.env_axes, shape_reason)
    if not config.frame_stack:
        return config.obs.structure.unflatten(frames)
    pairs = zip(frames, config.obs.leaves, strict=True)
    frames = [x.reshape(config.num_rings, *leaf.shape) for x, leaf in pairs]
    last = steps.get_newest_address(state).load_rows(state)
    is_same_episode = last.pointers.running_length > 0
    if config.continuity == "observations":
        encoded = observations.encode_observations(config, frames, (1, config.num_rings))
        location = last.read(state, "obs_location")
        # The step's `next_obs` is not known yet, and `is_close` does not depend on it.
        comparison = observations.compare_with_stored(state, last.env, location, encoded, encoded)
        is_same_episode &= comparison.is_close[0]
    stack = _push_frame(read_obs(state, last), frames, ~is_same_episode, config.stack_padding)
    return jax.tree.map(lambda x: x.reshape(config.env_axes + x.shape[1:]), stack)
