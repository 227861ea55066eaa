import functools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxreplay as replay
from jaxreplay.train import GymnaxAdapter
from tests.small import set_x64_mode
from tests.train.rollouts import assert_contents_equal, get_stats_without_warning

gymnax = pytest.importorskip("gymnax")
from gymnax.environments import environment, spaces  # noqa: E402
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper  # noqa: E402

KEY = jax.random.key(0)


def collect_steps(env, actions):
    """Returns the `[T, E]` steps that the adapter takes for `[T, E]` actions."""

    def scan_steps():
        inputs = jax.random.split(KEY, len(actions)), actions
        state = env.reset(KEY, actions.shape[1])
        return jax.lax.scan(lambda state, x: env.step(state, *x), state, inputs)[1]

    return jax.jit(scan_steps)()


def fill_buffer(env, actions):
    length, num_envs = actions.shape[:2]
    buffer = replay.init(env.example, length * num_envs, num_envs=num_envs)
    return replay.add(buffer, collect_steps(env, actions))


def generate_reference_steps(env, params, actions, env_index, num_envs):
    """Steps one environment without autoreset, with the keys that the adapter derives for it."""
    step, reset = jax.jit(env.step_env), jax.jit(env.reset_env)
    obs, state = reset(jax.random.split(KEY, num_envs)[env_index], params)
    for key, action in zip(jax.random.split(KEY, len(actions)), actions, strict=True):
        step_key, reset_key = jax.random.split(jax.random.split(key, num_envs + 1)[env_index])
        next_obs, state, reward, terminated, _ = step(step_key, state, action, params)
        truncated = state.time >= params.max_steps_in_episode
        yield replay.Transition(obs, action, reward, next_obs, terminated, truncated)
        obs, state = reset(reset_key, params) if terminated or truncated else (next_obs, state)


@pytest.mark.slow_except("CartPole-v1-15-f")
@pytest.mark.parametrize(
    ("name", "limit", "dtype"), [("CartPole-v1", 15, "f"), ("Breakout-MinAtar", 9, "?")]
)
def test_buffer_matches_a_reference_rollout(name, limit, dtype):
    gymnax_env, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=limit)
    actions = np.random.default_rng(0).integers(
        gymnax_env.num_actions, size=(60, 2), dtype=np.int32
    )
    buffer = fill_buffer(GymnaxAdapter(gymnax_env, params), actions)
    expected = [
        s
        for i in range(2)
        for s in generate_reference_steps(gymnax_env, params, actions[:, i], i, 2)
    ]
    assert any(s.terminated for s in expected) and any(s.truncated for s in expected)
    assert_contents_equal(buffer, expected)
    assert replay.contents(buffer).obs.dtype == dtype


@pytest.mark.slow
def test_rounding_does_not_split_pendulum_episodes():
    actions = np.random.default_rng(0).uniform(-2, 2, (450, 4, 1)).astype(np.float32)
    stats = get_stats_without_warning(fill_buffer(GymnaxAdapter("Pendulum-v1"), actions))
    assert (stats.episodes_added, stats.suspect_resets) == (12, 0)


@pytest.mark.slow
def test_constant_observation_causes_no_warning():
    buffer = fill_buffer(GymnaxAdapter("SimpleBandit-bsuite"), np.zeros((20, 2), np.int32))
    assert get_stats_without_warning(buffer).episodes_added == 40


def test_sticky_action_is_executed_but_the_given_action_is_stored():
    env = GymnaxAdapter("CartPole-v1", sticky_actions=0.25)
    _, step = jax.jit(lambda: env.step(env.reset(KEY, 4000), KEY, jnp.ones(4000, int)))()
    pushed_left = step.next_obs[:, 1] < step.obs[:, 1]
    assert step.action.all() and abs(pushed_left.mean() - 0.25) < 0.03


def test_one_action_for_many_environments_is_rejected():
    env = GymnaxAdapter("CartPole-v1")
    with pytest.raises(ValueError, match="one action per environment"):
        env.step(jax.eval_shape(lambda: env.reset(KEY, 3)), KEY, 0)


@pytest.fixture(scope="module")
def cartpole_and_state():
    env = GymnaxAdapter("CartPole-v1", sticky_actions=0.5)
    return env, jax.tree.map(np.array, jax.jit(env.reset, static_argnums=1)(KEY, 2))


@pytest.mark.parametrize(
    ("action", "error"),
    [([0.9, 0], TypeError), (jnp.full(2, 0.9), TypeError), (np.array([2**32, 1]), ValueError)],
)
def test_lossy_action_cast_is_rejected(cartpole_and_state, action, error):
    env, state = cartpole_and_state
    with pytest.raises(error, match=r"action .* int32"):
        env.step(state, KEY, action)


def test_step_does_not_alias_its_inputs(cartpole_and_state):
    (env, state), action = cartpole_and_state, np.ones(2, np.int32)
    captured = jax.make_jaxpr(lambda: env.step(state, KEY, action))().consts
    captured = [np.asarray(x) for x in captured if x.ndim]
    inputs = jax.tree.leaves((state, action))
    assert captured and not any(np.shares_memory(x, y) for x in captured for y in inputs)


def test_step_passes_index_checks_and_exports_for_two_platforms(cartpole_and_state):
    (env, state), action = cartpole_and_state, np.ones(2, np.int32)
    step = jax.jit(lambda key: env.step(state, key, action)[1].next_obs)
    error, expected = jax.jit(checkify.checkify(step, checkify.index_checks))(KEY)
    error.throw()
    exported = jax.export.export(step, platforms=("cpu", "cuda"))(KEY)
    np.testing.assert_allclose(exported.call(KEY), expected, atol=1e-6)


@pytest.mark.parametrize(("name", "x64"), [("CartPole-v1", True), ("Breakout-MinAtar", False)])
def test_step_accepts_default_integers_under_strict_promotion(name, x64):
    with set_x64_mode(x64), jax.numpy_dtype_promotion("strict"):
        env = GymnaxAdapter(name, sticky_actions=0.1)
        _, step = jax.eval_shape(lambda: env.step(env.reset(KEY, 1), KEY, jnp.zeros(1, int)))
    assert step.action.dtype == env.example.action.dtype == (np.int64 if x64 else np.int32)


def test_only_unwrapped_minatar_observations_are_cast_to_bool():
    class Centred(GymnaxWrapper):
        def reset(self, *args):
            obs, state = self._env.reset(*args)
            return obs - 0.5, state

        def step(self, *args):
            obs, *rest, info = self._env.step(*args)
            return obs - 0.5, *rest, {"final_observation": info["final_observation"] - 0.5}

    game = gymnax.make("Breakout-MinAtar")[0]
    obs = jax.jit(GymnaxAdapter(Centred(game)).reset, static_argnums=1)(KEY, 1).obs
    assert np.unique(obs).tolist() == [-0.5, 0.5]
    assert GymnaxAdapter(game, obs_dtype=np.uint8).example.obs.dtype == np.uint8
    with pytest.raises(TypeError, match=r"is float32, but is stored as bool.*obs_dtype"):
        GymnaxAdapter(Centred(game), obs_dtype=bool)


class Counter(environment.Environment):
    """Observes `[time]`. Terminates at time 3 after action 1, and is truncated at time 5."""

    default_params = environment.EnvParams(max_steps_in_episode=5)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        time = state.time + 1
        return (
            jnp.float32(time[None]),
            environment.EnvState(time),
            1.0,
            (time == 3) & (action == 1),
            {},
        )

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 9, (1,))


class Transform(GymnaxWrapper):
    """Transforms `obs`, and leaves the final observation in `info` unchanged."""

    def __init__(self, env, transform=lambda obs: 100 * obs):
        super().__init__(env)
        self.transform = transform

    def reset(self, *inputs):
        obs, state = self._env.reset(*inputs)
        return self.transform(obs), state

    def step(self, *inputs):
        obs, *outputs = self._env.step(*inputs)
        return self.transform(obs), *outputs


class ScaledCounter(Counter):
    def step(self, *inputs):
        obs, *outputs = super().step(*inputs)
        return 100 * obs, *outputs


class Opaque:
    """Has gymnax's interface, and no attribute that is an environment."""

    def __getattr__(self, name):
        return getattr(Counter(), name)


class RepeatTwice(GymnaxWrapper):
    def step(self, key, state, action, params):
        first = self._env.step(key, state, action, params)
        second = self._env.step(key, first[1], action, params)
        return jax.tree.map(functools.partial(jnp.where, first[3] | first[4]), first, second)


class TruncateAtTwo(GymnaxWrapper):
    def step(self, key, state, action, params):
        obs, state, reward, terminated, _, info = self._env.step(key, state, action, params)
        select = functools.partial(jnp.where, truncated := state.time == 2)
        obs, state = jax.tree.map(select, self._env.reset(key, params), (obs, state))
        return obs, state, reward, terminated, truncated, info


class ObserveState(GymnaxWrapper):
    def step(self, *inputs):
        _, state, *outputs = self._env.step(*inputs)
        return 100.0 * state.time[None], state, *outputs


class DropInfo(GymnaxWrapper):
    def step(self, *inputs):
        return *self._env.step(*inputs)[:-1], {}


TIMES = np.array([[1, 2, 3, 4, 5, 1], [1, 2, 3, 1, 2, 3]])
WRAPPED = {
    "scaled": (Transform(Counter()), 100 * TIMES),
    "nested": (LogWrapper(Transform(LogWrapper(Transform(Counter())))), 10_000 * TIMES),
    "clipped": (Transform(Counter(), lambda obs: obs.clip(max=2)), TIMES.clip(max=2)),
    "restructured": (Transform(Counter(), lambda obs: {"time": -obs[0]}), -TIMES),
    "computed from the state": (ObserveState(Counter()), 100 * TIMES),
    "subclass": (ScaledCounter(), 100 * TIMES),
    "other base class": (Transform(Opaque()), 100 * TIMES),
    "action repeat": (RepeatTwice(Counter()), [[2, 4, 5] * 2, [2, 3] * 3]),
    "scaled action repeat": (
        Transform(RepeatTwice(Counter())),
        [[200, 400, 500] * 2, [200, 300] * 3],
    ),
    "time limit": (TruncateAtTwo(Counter()), [[1, 2] * 3] * 2),
    "scaled time limit": (Transform(TruncateAtTwo(Counter())), [[100, 200] * 3] * 2),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_next_obs_passes_through_every_wrapper(name):
    env, expected = WRAPPED[name]
    steps = collect_steps(GymnaxAdapter(env), np.int32([[0, 1]] * 6))
    (next_obs,) = jax.tree.leaves(steps.next_obs)
    np.testing.assert_array_equal(np.reshape(next_obs, (6, 2)).T, expected)


def test_missing_final_observation_is_rejected():
    with pytest.raises(ValueError, match=r"DropInfo.step returns no info..final_observation"):
        GymnaxAdapter(DropInfo(Counter()))
