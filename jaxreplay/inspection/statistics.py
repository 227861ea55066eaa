"""A buffer's counters, and the warnings about misuse that are derived from them."""

import dataclasses
import warnings
from typing import Any, NamedTuple

from jax import Array

from jaxreplay._utils.records import Record
from jaxreplay.buffer import steps
from jaxreplay.buffer.state import State, validate_concrete, validate_state
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.inspection import access


class _Check(NamedTuple):
    """A warning, issued once a counter reaches `min_count` and `min_fraction` of `total`."""

    counter: str
    total: str
    min_count: int
    min_fraction: float
    message: str


_RESET_ADVICE = (
    "Either next_obs is the reset observation: pass the episode's final observation as next_obs. "
    "Or the step after it is a Gymnasium autoreset step: skip it with add's mask."
)
# A final observation can equal the next episode's first by coincidence, but a loop that stores the
# wrong one does so at every episode end. Many loops handle only truncation, so the two kinds of end
# are checked separately.
_CHECKS = (
    _Check(
        "episodes_broken",
        "steps_added",
        min_count=2,
        min_fraction=0.02,
        message="{count:,} of {total:,} steps were interrupted, because the next step's obs was "
        "not their next_obs. Add steps in order, with axes [T, E], and flag every reset. If "
        'observations are renormalised between steps, pass continuity="flags" to init.',
    ),
    _Check(
        "suspect_filler",
        "resets_after_termination",
        min_count=8,
        min_fraction=0.9,
        message="In {count:,} terminated steps, next_obs equals the next episode's first obs. "
        f"{_RESET_ADVICE} If the game continues after such a step, as after a lost life, set both "
        "terminated and truncated.",
    ),
    _Check(
        "suspect_resets",
        "resets_after_truncation",
        min_count=8,
        min_fraction=0.9,
        message="In {count:,} truncated steps, next_obs equals the next episode's first obs. "
        + _RESET_ADVICE,
    ),
    _Check(
        "priorities_rejected",
        "steps_added",
        min_count=2,
        min_fraction=0.02,
        message="{count:,} priorities were NaN or infinite, over {total:,} steps, and were "
        "skipped. Check the loss.",
    ),
    _Check(
        "steps_evicted_early",
        "steps_added",
        min_count=2,
        min_fraction=0.02,
        message="{count:,} of {total:,} steps were evicted early, because the observation ring "
        "was full. Lower min_mean_episode_length to use the full capacity.",
    ),
)


class Stats(Record):
    """A buffer's counters.

    Attributes:
      steps_added: Unmasked rows given to `add`.
      steps_stored: The same as `size`.
      steps_evicted: `steps_added - steps_stored`.
      steps_evicted_early: Steps evicted because the observation ring was full.
      steps_trimmed: Steps evicted from a running episode under `evict="episode"`.
      episodes_added: An episode counts with its first step.
      episodes_stored: Episodes with any step stored.
      episodes_evicted: Episodes with no step stored any more.
      episodes_interrupted: By `end_episodes`, or by an `obs` that is not the previous `next_obs`.
      priorities_stale: Priority updates for evicted steps.
      priorities_rejected: Priorities that were NaN or infinite.
      suspect_resets: Truncated steps whose `next_obs` is the next episode's first `obs`: a reset
        observation, a stored autoreset step, or a coincidence.
      suspect_filler: The same for terminated steps. Neither counts a step that has both flags, or
        whose `next_obs` equals its `obs`.
    """

    steps_added: int
    steps_stored: int
    steps_evicted: int
    steps_evicted_early: int
    steps_trimmed: int
    episodes_added: int
    episodes_stored: int
    episodes_evicted: int
    episodes_interrupted: int
    priorities_stale: int
    priorities_rejected: int
    suspect_resets: int
    suspect_filler: int


def stats(state: State) -> Stats:
    """Returns the counters as exact Python ints, and warns of signs that `add` is being misused.

    Eager only: in traced code, use `metrics`.

    Examples:
      >>> counters = replay.stats(state)
      >>> counters.steps_stored, counters.episodes_added
      (5, 2)
    """
    validate_concrete(state, "stats")
    rings, count = access.read_ring_status(state), access.read_counters(state)
    for mistake in describe_likely_mistakes(state):
        warnings.warn(mistake, stacklevel=2)
    return Stats(**_derive_fields(count, int(rings.size.sum()), int(rings.num_episodes.sum())))


def describe_likely_mistakes(state: State) -> list[str]:
    """Returns a message for each kind of misuse that a concrete state's counters indicate."""
    count = access.read_counters(state)
    running_episode_count = int((steps.fetch_pointers(state).running_length > 0).sum())
    interrupted_count = count["episodes_broken"] + count["episodes_ended"]
    flagged_count = count["episodes_added"] - interrupted_count - running_episode_count
    count = count | {"resets_after_termination": flagged_count - count["resets_after_truncation"]}
    return [
        check.message.format(count=count[check.counter], total=count[check.total])
        for check in _CHECKS
        if count[check.counter] >= max(check.min_count, check.min_fraction * count[check.total])
    ]


@make_jit_decorator()
def _compute_metrics(state: State) -> dict[str, Array]:
    validate_state(state)
    return _derive_fields(*access.compute_metrics(state))


def metrics(state: State) -> dict[str, Array]:
    """Returns the counters of `stats` as float32 scalars, for logging from a scan.

    Examples:
      >>> float(jax.jit(replay.metrics)(state)["episodes_stored"])
      2.0
    """
    return _compute_metrics(state)


def _derive_fields(count: dict[str, Any], size: Any, episodes: Any) -> dict[str, Any]:
    """Returns the fields of `Stats`, from the counters and the stored steps and episodes."""
    values = count | {
        "steps_stored": size,
        "steps_evicted": count["steps_added"] - size,
        "episodes_stored": episodes,
        "episodes_evicted": count["episodes_added"] - episodes,
        "episodes_interrupted": count["episodes_broken"] + count["episodes_ended"],
    }
    return {field.name: values[field.name] for field in dataclasses.fields(Stats)}
