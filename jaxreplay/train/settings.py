"""The settings that determine a run's results, and their validation.

Each field is a flag, whose help text is its docstring, and a key of `settings.json`.
"""

import dataclasses
import math
import re
from typing import Annotated, Any, Literal

import jax
import tyro

from jaxreplay.train.errors import UsageError

SWEEPABLE = ("alpha", "beta", "gamma", "n_step", "epsilon", "tau", "learning_rate")

_AXIS_SEPARATOR = re.compile(r"\s+(?=[\w-]+\s*=)")
_MAX_COUNT = 2**31 - 2**24  # Steps are counted in int32, with a margin for rounding up.
_MAX_RUNS = 100_000
_RANGES = {
    (0, 1): "sticky_actions beta gamma tau epsilon epsilon_start eval_epsilon final_learning_share",
    (0, _MAX_COUNT): "seed pooled recurrent burn_in warmup_steps epsilon_steps decay_steps",
    (0, 1000): "prefetch",
    (1, _MAX_COUNT): "steps num_envs max_episode_steps capacity min_mean_episode_length "
    "frame_stack n_step hidden head_hidden num_atoms sequence_length batch_size steps_per_update "
    "hold_exploration gradient_steps target_period eval_every eval_max_steps checkpoint_every",
    (1, _MAX_RUNS): "seeds",
    (10, _MAX_COUNT): "eval_episodes",
    (0, math.inf): "alpha learning_rate munchausen",
    (1e-30, math.inf): "adam_epsilon max_grad_norm obs_scale",
    (-math.inf, math.inf): "v_min v_max",
}


def parse_integer(text: str | float) -> int:
    """Parses an integer, also from `1e6` and `1_000_000`."""
    if not float(text).is_integer():
        raise ValueError(f"{text} is not an integer")
    return int(float(text))


Count = Annotated[
    int,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=lambda argv: parse_integer(argv[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    ),
]


@dataclasses.dataclass(frozen=True)
class Settings:
    """What to train, and how. Steps are environment steps of one seed."""

    env: tyro.conf.Positional[str]
    """A gymnax id (CartPole-v1, Breakout-MinAtar), gymnasium:ID or ALE/ID. It sets the defaults.
    For a custom environment, gymnasium:MODULE:ID or, in JAX, MODULE:CLASS."""
    env_args: tuple[str, ...] = ()
    """NAME=VALUE ... for the environment, as in size=8 slippery=False. May be repeated."""
    steps: Count = 100_000
    """Steps to train for, rounded up to a multiple of --num-envs. A resume may raise it."""
    seed: Count = 0
    """The first seed."""
    seeds: Count = 1
    """The number of seeds, trained as one vmapped program."""
    sweep: str | None = None
    """NAME=A,B,... trains every seed with each value. NAME is alpha, beta, gamma, n-step, epsilon,
    tau or learning-rate. Repeat the flag for a grid."""

    num_envs: Count = 16
    """Environments for each seed, over all devices."""
    sticky_actions: float = 0.0
    """The probability that an environment repeats the previous action."""
    max_episode_steps: Count | None = None
    """The step limit of an episode. None keeps the environment's limit."""
    full_actions: bool = False
    """MinAtar and Atari: offer all actions, not only those with an effect."""
    action_mask: bool = True
    """Choose only legal actions, if the observation or Gymnasium's info has an "action_mask"."""
    life_loss: bool = False
    """Atari: in training, a lost life ends the episode."""
    clip_rewards: bool = False
    """Atari: in training, clip rewards to [-1, 1]."""

    capacity: Count = 50_000
    """Steps in each seed's buffer."""
    storage: Literal["device", "host", "disk"] = "device"
    """Where the buffer is stored: on the network's devices, in host memory, or in host memory with
    observations on disk. The last two need one seed of a gymnasium: or ALE/ environment. A resume
    may change it."""
    prefetch: Count = 0
    """With --storage host or disk: batches to sample in advance. A resume may change it."""
    min_mean_episode_length: Count = 1
    """A larger value saves memory. If episodes are shorter, fewer steps are kept."""
    frame_stack: Count | None = None
    """The number of observations stacked for the agent."""
    prioritized: bool = True
    """Sample steps by priority, or else uniformly."""
    alpha: float = 0.5
    """The exponent of the priorities."""
    beta: float = 0.4
    """The initial exponent of the importance weights. It rises to 1 over --decay-steps."""
    n_step: Count = 3
    """Rewards summed before the bootstrap."""
    gamma: float = 0.99
    """Discount per step."""
    munchausen: float = 0.0
    """The temperature of Munchausen targets, such as 0.03; 0 disables them."""

    encoder: Literal["auto", "mlp", "minatar", "nature", "impala"] = "auto"
    """The observation encoder. auto selects it by shape."""
    hidden: tuple[Count, ...] | None = None
    """The widths of the dense layers, which follow any convolutions. None: set by the encoder."""
    obs_scale: tuple[float, ...] | None = None
    """The divisor of the mlp's inputs: one number, or one for each element. None scales
    them, and images too, by the bounds of their space."""
    layer_norm: bool = False
    """Normalise the encoder's layers."""
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype in which the encoder computes. Parameters, head and loss stay float32."""
    pooled: Count = 0
    """minatar: the channels of a second convolution, which is pooled over the grid; 0 for none."""
    head_hidden: tuple[Count, ...] = ()
    """The hidden layers of each stream of the head."""
    dueling: bool = True
    """Separate streams for value and advantage."""
    double_q: bool = True
    """Choose the next action with the online network."""
    noisy: bool = False
    """Explore with noisy layers in the head."""
    head: Literal["auto", "scalar", "c51", "quantile", "hl-gauss"] = "auto"
    """The representation of action values. auto is scalar, or c51 if --num-atoms is above 1."""
    rescale: bool = False
    """Learn returns on R2D2's square-root scale. --v-min and --v-max are then on that scale."""
    num_atoms: Count = 1
    """A head's atoms or quantiles. Left at 1, a head that needs several has 51."""
    v_min: float = -10.0
    """The lowest atom of c51 and hl-gauss."""
    v_max: float = 10.0
    """The highest atom."""
    recurrent: Count = 0
    """The width of a GRU after the encoder; 0 for none. With one, a batch's rows are sequences."""
    sequence_length: Count = 16
    """Steps of a sequence that contribute to the loss."""
    burn_in: Count = 4
    """Steps before those, which only refresh the GRU's stored state."""

    batch_size: Count = 64
    """Rows in an update, over all devices."""
    steps_per_update: Count = 16
    """Steps between two rounds of updates."""
    gradient_steps: Count = 1
    """Updates in each round. For four a step: --steps-per-update 1 --gradient-steps 4."""
    warmup_steps: Count = 1_000
    """Steps before the first update."""
    learning_rate: float = 1e-3
    """Adam's initial learning rate."""
    final_learning_share: float = 0.05
    """The fraction of the learning rate that remains after --decay-steps."""
    decay_steps: Count = 100_000
    """Steps over which the learning rate decays and beta increases."""
    adam_epsilon: float = 1e-8
    """Added to Adam's denominator."""
    max_grad_norm: float | None = None
    """The global norm to which gradients are clipped."""
    target_period: Count = 25
    """Updates between two updates of the target network."""
    tau: float = 1.0
    """The Polyak coefficient of a target update. 1 copies the online network."""
    epsilon_start: float = 1.0
    """The initial probability of a random action."""
    epsilon: float = 0.05
    """That probability after --epsilon-steps."""
    epsilon_steps: Count = 10_000
    """Steps over which epsilon decays."""
    hold_exploration: Count = 1
    """Vector steps for which random actions and the noise of noisy layers are held fixed."""

    eval_every: Count = 5_000
    """Steps between two rows of metrics.csv."""
    eval_episodes: Count = 10
    """Episodes in each evaluation, at least 10."""
    eval_epsilon: float = 0.0
    """The probability of a random action in an evaluation. With 0 it is greedy."""
    eval_max_steps: Count = 10_000
    """The step limit of an evaluation episode."""
    checkpoint_every: Count = 50_000
    """Steps between two checkpoints. There is also one at the end. A resume may change it."""


def format_flag(name: str) -> str:
    """Returns the command-line spelling of a field."""
    return "ENV" if name == "env" else "--" + name.replace("_", "-")


def parse_sweep(settings: Settings) -> dict[str, list[Any]]:
    """Returns the values of each swept setting, by field name."""
    if settings.sweep is None:
        return {}
    axes = {}
    for text in _AXIS_SEPARATOR.split(settings.sweep.strip()):
        name, values = _parse_axis(text)
        if name in axes:
            raise UsageError(f"--sweep names {name} twice. List all its values in one --sweep.")
        axes[name] = values
    return axes


def _parse_axis(text: str) -> tuple[str, list[Any]]:
    name, _, value_list = text.partition("=")
    name = name.strip().replace("-", "_")
    try:
        values = [float(value) for value in value_list.split(",")]
    except ValueError:
        values = []
    has_valid_type = name != "n_step" or all(value.is_integer() for value in values)
    if name not in SWEEPABLE or not values or not has_valid_type or len(set(values)) < len(values):
        raise UsageError(
            f"--sweep {text!r} must be a name and distinct values, as in alpha=0,0.5,1. "
            f"The names are {', '.join(SWEEPABLE)}; n_step takes integers."
        )
    return name, [int(value) for value in values] if name == "n_step" else values


def validate_settings(settings: Settings, num_devices: int) -> None:
    """Raises a `UsageError` that names the first invalid flag."""
    axes = parse_sweep(settings)
    _validate_ranges(settings)
    for name, values in axes.items():
        for value in values:
            _validate_ranges(dataclasses.replace(settings, **{name: value}))
    run_count = settings.seeds * math.prod(map(len, axes.values()))
    if run_count > _MAX_RUNS:
        raise UsageError(
            f"--seeds and --sweep specify {run_count:,} runs; the maximum is {_MAX_RUNS:,}."
        )
    for name in ("num_envs", "batch_size"):
        if getattr(settings, name) % num_devices:
            raise UsageError(
                f"{format_flag(name)} {getattr(settings, name)} does not divide among "
                f"{num_devices} devices. Give a multiple of {num_devices}, or lower --devices."
            )
    if settings.steps // settings.steps_per_update * settings.gradient_steps > _MAX_COUNT:
        raise UsageError(f"A run makes at most {_MAX_COUNT:,} updates. Lower --gradient-steps.")
    if (settings.life_loss or settings.clip_rewards) and not settings.env.startswith("ALE/"):
        raise UsageError("--life-loss and --clip-rewards are for ALE/ games only. Remove them.")
    if settings.storage == "device" and settings.prefetch:
        raise UsageError("--prefetch is for --storage host or disk only. Remove it.")
    if settings.storage != "device" and (run_count > 1 or jax.process_count() > 1):
        raise UsageError(
            f"--storage {settings.storage} keeps one buffer in one process. Remove --seeds, "
            "--sweep and --coordinator, or use --storage device."
        )


def _validate_ranges(settings: Settings) -> None:
    for (low, high), names in _RANGES.items():
        for name in names.split():
            setting = getattr(settings, name)
            for value in setting if isinstance(setting, tuple) else [setting]:
                if value is not None and not (low <= value <= high and math.isfinite(value)):
                    raise UsageError(
                        f"{format_flag(name)} must be between {low} and {high}, not {value}."
                    )
