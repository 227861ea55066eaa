"""Default settings by environment. The fallback has a scalar head, which needs no value range."""

from typing import Any

from jaxreplay.train.settings import Settings

_CLASSIC: dict[str, Any] = {"num_atoms": 51, "learning_rate": 2e-3}
_LONGER: dict[str, Any] = {"steps": 200_000, "decay_steps": 200_000}

_MINATAR: dict[str, Any] = {
    # The published protocol: sticky actions, all six actions, and no episode step limit.
    "sticky_actions": 0.1,
    "full_actions": True,
    "max_episode_steps": 10**9,
    "steps": 1_000_000,
    "num_envs": 32,
    "capacity": 500_000,
    "min_mean_episode_length": 10,
    "encoder": "minatar",
    "hidden": (128,),
    "pooled": 32,
    "layer_norm": True,
    "double_q": False,
    "munchausen": 0.03,
    "n_step": 2,
    "v_min": 0.0,  # Used only if --head selects a head with atoms.
    "v_max": 25.0,
    "steps_per_update": 16,
    "warmup_steps": 5_000,
    "decay_steps": 1_000_000,
    "final_learning_share": 0.05,
    "adam_epsilon": 1e-5,
    "target_period": 32,
    "epsilon": 0.01,
    "epsilon_steps": 50_000,
    "eval_every": 100_000,
    "eval_episodes": 32,
    "checkpoint_every": 500_000,
}

_ATARI: dict[str, Any] = {
    "sticky_actions": 0.25,
    "clip_rewards": True,
    "steps": 10_000_000,
    "capacity": 1_000_000,
    "min_mean_episode_length": 20,
    "frame_stack": 4,
    "encoder": "nature",
    "hidden": (512,),
    "num_atoms": 51,
    "batch_size": 32,
    "steps_per_update": 4,
    "warmup_steps": 10_000,
    "learning_rate": 1e-4,
    "final_learning_share": 1.0,
    "decay_steps": 10_000_000,
    "adam_epsilon": 1.5e-4,
    "max_grad_norm": 10.0,
    "target_period": 500,
    "epsilon": 0.01,
    "epsilon_steps": 100_000,
    "eval_every": 250_000,
    # The evaluation of DQN Zoo's DQN. A greedy policy may never press fire after a lost life.
    "eval_epsilon": 0.05,
    "eval_max_steps": 27_000,
    "checkpoint_every": 1_000_000,
}

_BY_NAME: dict[str, dict[str, Any]] = {
    "CartPole-v1": _CLASSIC | {"v_min": 0.0, "v_max": 100.0, "obs_scale": (2.4, 2.0, 0.21, 2.0)},
    "Acrobot-v1": _CLASSIC
    | _LONGER
    | {"v_min": -100.0, "v_max": 0.0, "obs_scale": (1.0, 1.0, 1.0, 1.0, 4.0, 8.0)},
    "MountainCar-v0": _LONGER
    | {"obs_scale": (0.5, 0.03), "layer_norm": True, "learning_rate": 2e-3}
    | {"n_step": 4, "steps_per_update": 8, "target_period": 50}
    # Random actions that change at every step cancel, and never get the car up the hill.
    | {"hold_exploration": 20, "epsilon": 0.01, "epsilon_steps": 60_000},
    "MemoryChain-bsuite": {"steps": 30_000, "recurrent": 32, "hidden": (32,), "batch_size": 32}
    | {
        "sequence_length": 6,
        "burn_in": 2,
        "obs_scale": (1.0,),
        "learning_rate": 3e-3,
        "eval_episodes": 100,
    },
    # Freeway's 2,500 steps are a rule of the game.
    "Freeway-MinAtar": _MINATAR | {"max_episode_steps": None},
}


def get_default_settings(env: str) -> Settings:
    """Returns the default settings for an environment's name."""
    family = _ATARI if env.startswith("ALE/") else _MINATAR if env.endswith("-MinAtar") else {}
    return Settings(env, **_BY_NAME.get(env.removeprefix("gymnasium:"), family))
