"""After a call returns, the caller may modify its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import assert_identical
from tests.small import EXAMPLE, KEY, make_episode

STEPS = make_episode(np.arange(1, 6)).replace(
    action=np.arange(5, dtype=np.int32), extras=np.ones(5, "f4")
)


def copy_aligned(tree):
    """Returns NumPy copies that a CPU device would alias."""

    def copy(x):
        x = np.asarray(x)
        memory = np.zeros(x.nbytes + 64, np.uint8)
        view = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % 64)
        view[...] = x
        return view

    return jax.tree.map(copy, tree)


@jax.jit
def delay_arrays(tree):
    """Returns `tree` after a long computation, so a dependent call runs long after dispatch."""
    x = jax.lax.fori_loop(0, 150, lambda _, x: jnp.tanh(x @ x), jnp.ones((256, 256)))
    return jax.tree.map(lambda leaf: jnp.where(x[0, 0] > 0, leaf, jnp.zeros_like(leaf)), tree)


@pytest.fixture(scope="module")
def state():
    return replay.add(replay.init(EXAMPLE.replace(extras=0.0), 16, frame_stack=2), STEPS)


FIVE = np.arange(5, dtype=np.int32)
CALLS = {
    "add": lambda s, i: (
        lambda s, x, p, m: replay.add(s, x, priority=p, mask=m),
        s,
        STEPS,
        STEPS.reward,
        FIVE > 0,
    ),
    "update_priorities": lambda s, i: (replay.update_priorities, s, i, STEPS.reward),
    "update_extras": lambda s, i: (replay.update_extras, s, i, STEPS.reward),
    "end_episodes": lambda s, i: (replay.end_episodes, s, np.array(True)),
    "get": lambda s, i: (lambda s, i, n: replay.get(s, i, n_step=n, max_n_step=3), s, i, FIVE + 1),
    "index_at": lambda s, i: (replay.index_at, s, FIVE),
    "recent_obs": lambda s, i: (replay.recent_obs, s, np.array(5, np.float32)),
    "a state in NumPy": lambda s, i: (lambda i, s: replay.get(s, i), i, s),
    "push_frame": lambda s, i: (
        lambda x, stack: replay.push_frame(stack, x, False),
        1.0,
        STEPS.obs,
    ),
    "sequence_priority": lambda s, i: (
        lambda m, x: replay.sequence_priority(x, m),
        FIVE > 0,
        STEPS.obs,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_result_does_not_depend_on_later_changes_to_the_arguments(state, name):
    call, first, *others = CALLS[name](state, replay.index_at(state, FIVE))
    expected = call(first, *copy_aligned(others))
    reused = copy_aligned(others)
    # A traced call retains its NumPy arguments, and reads them only when it is lowered.
    deferred = jax.jit(lambda: call(first, *reused)).trace()
    jax.tree.map(lambda x: x.fill(0), reused)
    assert_identical(deferred.lower().compile()(), expected)


@pytest.mark.slow
def test_large_slices_of_one_reused_array_are_stored_unchanged():
    obs, flags = copy_aligned(np.zeros((129, 16, 64), np.float32)), np.zeros((128, 16), bool)
    state = delay_arrays(
        replay.init(EXAMPLE.replace(obs=obs[0, 0], next_obs=obs[0, 0]), 8192, num_envs=16)
    )
    for i in range(4):
        obs.fill(i)
        steps = replay.Transition(obs[:-1], flags + i, flags, obs[1:], flags, flags)
        state = replay.add(delay_arrays(state), steps, donate=True)
    batch = replay.sample(state, KEY, 512)
    assert (batch.obs == batch.action[:, None]).all()


def test_queued_calls_keep_separate_copies():
    state = delay_arrays(replay.init_items(np.zeros(40, np.int32), 100, prioritized=False))
    item = np.zeros(40, np.int32)
    for i in range(100):
        item.fill(i)
        state = replay.add(state if i % 30 else delay_arrays(state), item, donate=True)
    assert (replay.contents(state) == np.arange(100)[:, None]).all()


@pytest.mark.slow
def test_packed_arrays_of_any_layout_keep_their_bits():
    rng, dtypes = np.random.default_rng(0), ("?", "i1", "u2", "i4", "f4", "f2")
    # More shapes than are packed, whose byte counts are not multiples of 4.
    items = [
        rng.integers(0, 2 if dtype == "?" else 256, (3, size * np.dtype(dtype).itemsize), "u1")
        for size in (1, 2, 3, 9, 11)
        for dtype in dtypes
    ]
    items = [x.view(dtype) for x, dtype in zip(items, dtypes * 5, strict=True)]
    items[4][0] = np.uint32(0x7FC01234).view("f4")  # A NaN with a payload.
    layouts = (np.asarray, np.asfortranarray, lambda x: x[::-1].copy()[::-1], jnp.asarray)
    inputs = [layouts[number % 4](x) for number, x in enumerate(items)]
    state = replay.init_items([x[0] for x in items], 4)
    state = replay.add(state, inputs, priority=[1, 2, 3], mask=np.array([True, False, True]))
    assert [x.tobytes() for x in replay.contents(state)] == [x[::2].tobytes() for x in items]
    assert replay.priorities(state).tolist() == [1, 3]
