import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import assert_identical
from tests.small import EXAMPLE, KEY, make_buffer, make_episode

STEP = replay.Transition(
    {"image": np.zeros(2, np.uint8)}, np.uint8(0), 0, {"image": np.zeros(2, np.uint8)}, 0, 0
)


def add_and_read(**changes):
    return replay.contents(replay.add(replay.init(STEP, 4), STEP.replace(**changes)))


@pytest.mark.parametrize(
    ("field", "given", "expected"),
    [
        ("action", 200, np.uint8(200)),
        ("action", np.int64(200), np.uint8(200)),
        ("action", True, np.uint8(1)),
        ("action", jnp.array(True), np.uint8(1)),
        ("reward", 2**40, np.float32(2**40)),
        ("reward", np.float64(0.1), np.float32(0.1)),
        ("reward", jnp.int32(3), np.float32(3)),
        ("reward", jnp.bfloat16(1.5), np.float32(1.5)),
        ("terminated", 2**32, np.True_),
        ("terminated", 1e-60, np.True_),
        ("terminated", jnp.float32(0), np.False_),
    ],
)
def test_values_are_cast_without_loss(field, given, expected):
    np.testing.assert_array_equal(
        getattr(add_and_read(**{field: given}), field)[0], expected, strict=True
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"action": 300.7}, TypeError, r"transition.action is float64.*uint8"),
        ({"action": jnp.float32(3)}, TypeError, r"transition.action is float32.*uint8"),
        ({"action": np.int64(300)}, ValueError, r"transition.action holds 300.*uint8.*wider"),
        ({"action": -1}, ValueError, "holds -1"),
        ({"action": 2**70}, ValueError, "fits no integer type"),
        ({"action": jnp.int32(3)}, TypeError, r"JAX int32.*astype\(jnp.uint8\)"),
        ({"action": [[1], [2, 3]]}, ValueError, "transition.action has rows of different lengths"),
        ({"action": "left"}, TypeError, "transition.action must be an array or a number"),
        ({"reward": 1j}, TypeError, "transition.reward is complex"),
        ({"reward": np.zeros(3)}, ValueError, r"transition.reward has shape \(3,\).*broadcast"),
        (
            {"obs": {"image": np.zeros(3, int)}},
            ValueError,
            r"obs\['image'\] has shape \(3,\).*\(T, 2\)",
        ),
        ({"obs": {"pixels": np.zeros(2, int)}}, ValueError, r"lacks transition.obs\['image'\]"),
        ({"extras": {"new": 1}}, ValueError, r"unexpected transition.extras\['new'\]"),
        ({"action": None}, ValueError, "lacks transition.action"),
    ],
)
def test_invalid_step_is_rejected_and_the_donated_state_stays_valid(changes, error, message):
    state = replay.add(replay.init(STEP, 4), STEP)
    with pytest.raises(error, match=message):
        replay.add(state, STEP.replace(**changes), donate=True)
    assert replay.size(replay.add(state, STEP)) == 2


def test_list_of_numbers_is_accepted_as_an_array():
    assert add_and_read(obs={"image": [3, 4]}).obs["image"].tolist() == [[3, 4]]


def test_masked_rows_are_not_checked():
    steps = jax.tree.map(lambda x: np.stack([x, x]), STEP).replace(action=np.array([-1, 7]))
    state = replay.add(replay.init(STEP, 4), steps, mask=[0, 1], priority=[np.nan, 2])
    assert replay.contents(state).action.tolist() == [7]
    assert replay.stats(state).priorities_rejected == 0


def test_empty_chunk_changes_nothing():
    assert_identical(make_buffer(make_episode([])), make_buffer())


def test_example_may_be_abstract_and_capacity_a_float():
    abstract = jax.eval_shape(lambda: STEP)
    assert_identical(
        replay.init(abstract, 1e2, num_envs=np.int64(3)), replay.init(STEP, 102, num_envs=3)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be an integer of at least 1"),
        ({"capacity": 2.5}, "capacity must be an integer"),
        ({"capacity": 2**31}, r"needs [\d,]+ bytes.*indices address at most"),
        ({"capacity": 1e7, "example": EXAMPLE.replace(action=np.zeros(10**6))}, r"40.0 TB.*has"),
        ({"num_envs": 0}, "num_envs"),
        ({"alpha": -0.1}, "alpha must be finite and at least 0"),
        ({"alpha": jnp.array(np.nan)}, "alpha"),
        ({"frame_stack": 0}, "frame_stack"),
        ({"min_mean_episode_length": 0.5}, "min_mean_episode_length"),
        ({"evict": "oldest"}, "evict must be 'step' or 'episode'"),
        ({"prioritized": "no"}, "prioritized .* must be True or False"),
        ({"weight_norm": "max"}, "weight_norm"),
        ({"stack_padding": "edge"}, "stack_padding"),
        ({"continuity": None}, "continuity"),
        ({"example": make_episode([1, 2])}, "without leading axes"),
        ({"example": EXAMPLE.replace(next_obs=np.zeros(2))}, "example.next_obs has shapes"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        replay.init(**{"example": EXAMPLE, "capacity": 8} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: replay.sample(s, KEY, 0), ValueError, "batch_size"),
        (lambda s: replay.sample(s, KEY, 2, gamma=1.1), ValueError, r"gamma must be in \[0, 1\]"),
        (lambda s: replay.sample(s, KEY, 2, beta=-1), ValueError, "beta"),
        (lambda s: replay.sample(s, KEY, 2, n_step=0), ValueError, "n_step"),
        (lambda s: replay.sample(s, KEY, 2, n_step=(3, 1)), ValueError, "low <= high"),
        (lambda s: replay.sample(s, 0, 2), TypeError, r"jax.random.key\(seed\)"),
        (lambda s: replay.sample(s, None, 2), TypeError, "one PRNG key, but got None"),
        (lambda s: replay.add(s, vars(EXAMPLE)), ValueError, "must be a jaxreplay.Transition"),
        (lambda s: replay.update_priorities(s, replay.index_at(s, 0), None), TypeError, "priority"),
        (lambda s: replay.sample(KEY, s, 2), TypeError, "first argument"),
        (lambda s: jax.jit(lambda n: replay.sample(s, KEY, n))(2), TypeError, "cannot be traced"),
        (
            lambda s: jax.jit(lambda n: replay.sample(s, KEY, 2, n_step=n))(2),
            ValueError,
            "max_n_step",
        ),
        (lambda s: replay.get(s, np.arange(2)), TypeError, "index_at"),
        (lambda s: replay.index_at(s, 0.5), TypeError, "integers"),
        (
            lambda s: replay.add(s, make_episode([1, 2]), mask=np.ones((2, 1))),
            ValueError,
            "mask has shape",
        ),
        (lambda s: replay.sample_items(s, KEY, 2), TypeError, "init_items"),
        (lambda s: replay.recent_obs(s, np.zeros(3)), ValueError, r"obs has shape \(3,\)"),
        (lambda s: jax.jit(replay.stats)(s), ValueError, "select buffer i"),
        (
            lambda s: replay.contents(jax.tree.map(lambda x: x[None], s)),
            ValueError,
            "select buffer i",
        ),
        (
            lambda s: replay.sample(jax.tree.map(lambda x: x[None], s), KEY, 2),
            ValueError,
            "jax.vmap",
        ),
    ],
)
def test_invalid_argument_is_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call(make_buffer())


def test_donation_invalidates_only_the_donated_state():
    first = make_buffer(make_episode([1]))
    second = replay.update_priorities(first, replay.index_at(first, 0), 3.0)
    replay.add(second, make_episode([2]), donate=True)
    assert replay.contents(first).reward.tolist() == [1]
    for use in (
        replay.stats,
        lambda s: replay.add(s, make_episode([3])),
        lambda s: replay.sample(s, KEY, 1),
    ):
        with pytest.raises(ValueError, match="donated to an earlier call"):
            use(second)


def test_copying_a_large_state_warns_once():
    state = replay.init_items(np.zeros(1000, np.uint8), 65_001, prioritized=False)
    item = np.ones(1000, np.uint8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = replay.add(state, item, donate=True)
        assert not caught
        replay.add(replay.add(state, item), item)
    assert ["donate=True" in str(x.message) and x.filename for x in caught] == [__file__]


def test_a_million_stacked_frames_are_stored_once():
    frame = jax.ShapeDtypeStruct((84, 84), np.uint8)
    example = EXAMPLE.replace(obs=frame, next_obs=frame)
    state = jax.eval_shape(
        lambda: replay.init(example, 1e6, frame_stack=4, min_mean_episode_length=20)
    )
    assert 7.056e9 < replay.nbytes(state) <= 1.07 * 7.056e9


def test_import_loads_no_heavy_library():
    heavy_modules = "{'flax', 'optax', 'tensorstore', 'matplotlib', 'gymnax', 'gymnasium'}"
    code = f"import sys, jaxreplay; sys.exit(str({heavy_modules} & set(sys.modules) or '') or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_records_reject_wrong_fields_and_assignment():
    fields = vars(replay.Transition(0.0, 0, 0.0, 1.0, False, False))
    with pytest.raises(TypeError, match="done"):
        replay.Transition(**fields, done=True)
    with pytest.raises(TypeError, match="obs"):
        replay.Transition(**{name: x for name, x in fields.items() if name != "obs"})
    with pytest.raises(AttributeError, match="reward"):
        replay.Transition(**fields).reward = 2.0


def test_out_of_range_env_is_rejected_or_if_traced_adds_nothing():
    state = make_buffer(num_envs=2)
    with pytest.raises(ValueError, match="env must be below 2"):
        replay.add(state, EXAMPLE, env=2)
    with pytest.raises(ValueError, match=r"expects \(\) or \(T,\): env is given"):
        replay.add(state, jax.tree.map(lambda x: np.full((3, 2), x), EXAMPLE), env=0)
    add = jax.jit(lambda env: replay.size(replay.add(state, EXAMPLE, env=env), per_env=True))
    assert [add(env).tolist() for env in (-1, 1, 2)] == [[0, 0], [0, 1], [0, 0]]
