"""Builds the encoder, the network and the agent from the settings and the observation space."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxreplay import dqn
from jaxreplay.train.environments import ACTION_MASK_KEY, Adapter, get_action_counts
from jaxreplay.train.settings import Settings
from jaxreplay.types import PyTree

_WIDTHS = {"minatar": 128, "impala": 256, "nature": 512}
_MAX_BOUND = 1e4  # A larger bound is treated as infinite.


def make_network(settings: Settings, env: Adapter) -> dqn.DQN:
    """Returns the network for an environment's observations and actions."""
    obs = env.example.obs
    encoder = make_encoder(settings, obs, env.observation_space)
    if settings.recurrent:
        encoder = dqn.Recurrent(torso=encoder, features=settings.recurrent, dtype=encoder.dtype)
    return dqn.DQN(
        num_actions=get_action_counts(settings.env, env.action_space),
        encoder=encoder,
        dueling=settings.dueling,
        double_q=settings.double_q,
        noisy=settings.noisy,
        legal_actions=ACTION_MASK_KEY
        if settings.action_mask and isinstance(obs, dict) and ACTION_MASK_KEY in obs
        else None,
        head_hidden=settings.head_hidden,
        head=dqn.Rescaled(_make_head(settings)) if settings.rescale else _make_head(settings),
    )


def _make_head(settings: Settings) -> dqn.Head:
    if settings.head == "scalar" or (settings.head == "auto" and settings.num_atoms == 1):
        return dqn.Scalar()
    atom_count = settings.num_atoms if settings.num_atoms > 1 else 51
    if settings.head == "quantile":
        return dqn.Quantile(atom_count)
    return (dqn.HLGauss if settings.head == "hl-gauss" else dqn.Categorical)(
        atom_count, settings.v_min, settings.v_max
    )


def get_beta_schedule(settings: Settings) -> list[tuple[int, float]]:
    """Returns the `(step, beta)` points between which beta is interpolated."""
    return [(0, settings.beta), (settings.decay_steps, 1.0)]


def make_agent(settings: Settings, net: dqn.DQN, axis_name: str | None = None) -> dqn.Agent:
    """Returns the agent. Swept settings may be traced."""
    update_count = settings.decay_steps / settings.steps_per_update * settings.gradient_steps
    final_point = (update_count, settings.learning_rate * settings.final_learning_share)
    optimizer = optax.adam(
        dqn.as_schedule([(0, settings.learning_rate), final_point]), eps=settings.adam_epsilon
    )
    if settings.max_grad_norm is not None:
        optimizer = optax.chain(optax.clip_by_global_norm(settings.max_grad_norm), optimizer)
    return dqn.Agent(
        net,
        optimizer,
        epsilon=[(0, settings.epsilon_start), (settings.epsilon_steps, settings.epsilon)],
        beta=get_beta_schedule(settings),
        target_period=settings.target_period,
        tau=settings.tau,
        axis_name=axis_name,
    )


def make_encoder(settings: Settings, obs: PyTree, space: Any) -> Any:
    """Returns convolutions for the images in `obs`, and dense layers for all other leaves."""
    leaves, spaces = jax.tree.leaves(obs), _flatten_space(space)
    spaces = spaces if len(spaces) == len(leaves) else [None] * len(leaves)
    encoder_names = [select_convolutional_encoder(leaf.shape) for leaf in leaves]
    is_array = jax.tree_util.treedef_is_leaf(jax.tree.structure(obs))
    if settings.encoder == "mlp":
        encoder_names = [None] * len(leaves)
    elif settings.encoder != "auto":
        encoder_names = [
            settings.encoder if name or not any(encoder_names) else None for name in encoder_names
        ]
    bounds = [_get_bound(space, leaf) for space, leaf in zip(spaces, leaves, strict=True)]
    convolutions = [
        _make_convolutions(settings, name, float(bound.max())) if name else None
        for name, bound in zip(encoder_names, bounds, strict=True)
    ]
    if is_array and convolutions[0] and len(settings.hidden or ()) <= 1:
        return convolutions[0]
    hidden = (64, 64) if settings.hidden is None else settings.hidden
    if any(encoder_names):  # The convolutional encoders use the first width.
        hidden = (256,) if settings.hidden is None else hidden[1:] or hidden

    frames = settings.frame_stack or 1
    # One-hot encoding would give a grid `[H, W, C]` one axis more than convolutions accept.
    classes = tuple(
        0 if name and leaf.ndim == 3 else _count_classes(space)
        for name, leaf, space in zip(encoder_names, leaves, spaces, strict=True)
    )
    if settings.obs_scale is None:
        scales = [
            np.ones(encoder.features if encoder else frames * bound.size * count)
            if encoder or count
            else np.tile(bound.ravel(), frames)
            for encoder, count, bound in zip(convolutions, classes, bounds, strict=True)
        ]
        scale = tuple(np.concatenate(scales).tolist())
        scale = scale[:1] if len(set(scale)) == 1 else scale
    else:
        scale = settings.obs_scale * (1 if len(settings.obs_scale) == 1 else frames)
    encoders = tuple(convolutions) if any(encoder_names) else ()
    classes = classes if any(classes) else ()
    return dqn.MLP(
        features=hidden,
        scale=scale,
        categories=classes,
        layer_norm=settings.layer_norm,
        encoders=encoders,
        dtype=_get_dtype(settings),
    )


def select_convolutional_encoder(shape: tuple[int, ...]) -> str | None:
    """Returns the encoder's name for an image or a grid of this shape, and otherwise None."""
    if len(shape) not in (2, 3):
        return None
    side = sorted(shape)[-2]
    if side >= 16:
        return "nature" if side >= 36 else "impala"
    return "minatar" if len(shape) == 3 and min(shape[:2]) >= 3 else None


def _make_convolutions(settings: Settings, name: str, bound: float) -> Any:
    options: dict[str, Any] = {"features": (settings.hidden or [_WIDTHS[name]])[0]}
    options |= {"layer_norm": settings.layer_norm} | (
        {"scale": bound} if settings.obs_scale is None else {}
    )
    options["dtype"] = _get_dtype(settings)
    if name == "minatar":
        return dqn.MinAtarCNN(pooled=settings.pooled, **options)
    return (dqn.NatureCNN if name == "nature" else dqn.ImpalaCNN)(**options)


def _get_dtype(settings: Settings) -> Any:
    """Returns the encoders' `dtype`. With None, Flax computes in the parameters' float32."""
    return jnp.bfloat16 if settings.compute_dtype == "bfloat16" else None


def _flatten_space(space: Any) -> list[Any]:
    """Returns the spaces of an observation's leaves, in pytree order."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return [space]
    parts = [parts[name] for name in sorted(parts)] if isinstance(parts, Mapping) else parts
    return [leaf for part in parts for leaf in _flatten_space(part)]


def _count_classes(space: Any) -> int:
    """Returns a leaf's number of classes, 0 unless it is discrete."""
    if type(space).__name__ == "MultiDiscrete":
        return int(np.max(space.nvec))
    return int(space.n) if type(space).__name__ == "Discrete" else 0


def _get_bound(space: Any, leaf: Any) -> np.ndarray:
    """Returns the largest magnitude that each element can have, or 1 where that is not known."""
    low, high = (np.abs(np.asarray(getattr(space, end, 1), float)) for end in ("low", "high"))
    bound = np.maximum(low, high)
    if bound.size not in (1, math.prod(leaf.shape)):  # Some of gymnax's spaces have other shapes.
        bound = bound.max()
    is_known = (bound > 0) & ((bound <= _MAX_BOUND) | (leaf.dtype == np.uint16))
    return np.resize(np.where(is_known, bound, 1), leaf.shape)
