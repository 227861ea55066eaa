"""Samples and reads plain items."""

from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import randomness
from jaxreplay.buffer import priorities
from jaxreplay.buffer.state import State, validate_single_buffer
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules
from jaxreplay.sampling.fields import read_steps
from jaxreplay.sampling.rules import DrawOptions, Rule, RuleFunction
from jaxreplay.types import AxisName, BatchSize, Draw, Index, Items


def sample_items(
    state: State,
    key: Array,
    batch_size: BatchSize,
    *,
    rule: Rule | RuleFunction | None = None,
    beta: ArrayLike = 0.4,
    axis_name: AxisName = None,
) -> Items:
    """Draws from a buffer created by `init_items`, as `sample` draws steps.

    Examples:
      >>> levels = replay.init_items({"seed": 0}, 100, alpha=1.0)
      >>> levels = replay.add(levels, {"seed": np.array([7, 8])}, priority=np.array([1.0, 3.0]))
      >>> sorted(replay.sample_items(levels, key, 4).item["seed"].tolist())
      [7, 8, 8, 8]
    """
    return _sample_items(state, key, rules.validate_draw_options(batch_size, rule, beta, axis_name))


@make_jit_decorator()
@backend.with_read_barrier
def _sample_items(state: State, key: Array, options: DrawOptions) -> Items:
    validate_single_buffer(state, "items")
    key = randomness.fold_in_axis_index(key, options.axis_name)
    return _read_items(state, *rules.draw_steps(state, key, options))


def get_items(state: State, index: Index | Draw) -> Items:
    """Returns the items at `index`, as `get` returns steps.

    Examples:
      >>> levels = replay.add(replay.init_items(0, 100), np.array([7, 8]))
      >>> int(replay.get_items(levels, replay.index_at(levels, 1)).item)
      8
    """
    return _get_items(state, index)


@make_jit_decorator()
@backend.with_read_barrier
def _get_items(state: State, index: Index | Draw) -> Items:
    validate_single_buffer(state, "items")
    return _read_items(state, *rules.resolve_index(state, index))


def _read_items(state: State, address: Address, draw: Draw) -> Items:
    priority = priorities.get_priorities(state, address.slot)
    return Items(item=read_steps(state, address), priority=priority, **vars(draw))
