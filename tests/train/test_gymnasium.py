import collections
import contextlib
import copy

import jax
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.train import GymnasiumAdapter
from jaxreplay.train.environments import make_env
from jaxreplay.train.errors import UsageError
from jaxreplay.train.settings import Settings
from tests.train.rollouts import (
    SMALL_RUN_FLAGS,
    assert_contents_equal,
    get_stats_without_warning,
    read_metrics,
    stack_steps,
)

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces


class Walk(gymnasium.Env):
    """Has a dict observation that it overrides in position, and actions that start at -1."""

    action_space = gymnasium.spaces.Discrete(2, start=-1)
    observation_space = gymnasium.spaces.Dict(
        position=gymnasium.spaces.Box(-9, 9, (2,), np.float64), label=gymnasium.spaces.Discrete(3)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = collections.OrderedDict(position=self.np_random.uniform(size=2), label=0)
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.obs["position"] += action
        self.obs["label"] = int(self.np_random.integers(3))
        return self.obs, float(action), bool(self.obs["position"][0] < -2), False, {}


gymnasium.register("Walk-v0", Walk, max_episode_steps=5, disable_env_checker=True)
LIMITS = {"CartPole-v1": 14, "FrozenLake-v1": 5, "Walk-v0": 5, "Blackjack-v1": 2}


def generate_reference_steps(env, seed, actions):
    obs = copy.deepcopy(env.reset(seed=seed)[0])
    for action in actions:
        next_obs, reward, terminated, truncated, _ = copy.deepcopy(env.step(action))
        before, after = (dict(x) if isinstance(x, dict) else x for x in (obs, next_obs))
        yield replay.Transition(before, action, reward, after, terminated, truncated)
        obs = copy.deepcopy(env.reset()[0]) if terminated or truncated else next_obs


@pytest.mark.slow_except(
    "CartPole-v1-single",
    "CartPole-v1-NextStep",
    "CartPole-v1-SameStep",
    "CartPole-v1-Disabled",
    "FrozenLake-v1-NextStep",
)
@pytest.mark.parametrize("mode", ["single", "NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("name", LIMITS)
def test_buffer_matches_a_reference_rollout(name, mode):
    def make_sub_env():
        return gymnasium.make(name, max_episode_steps=LIMITS[name])

    if mode == "single":
        env = GymnasiumAdapter(make_sub_env())
    else:
        env = GymnasiumAdapter(
            gymnasium.vector.SyncVectorEnv([make_sub_env] * 3, False, autoreset_mode=mode)
        )
    space, rng = env.action_space, np.random.default_rng(0)
    actions = space.start + rng.integers(space.n, size=(80,) if mode == "single" else (80, 3))
    env.reset(seed=7)
    is_first, (steps, masks) = stack_steps([(env.is_first, env.step(x)) for x in actions])
    buffer = replay.add(replay.init(env.example, 300, num_envs=env.num_envs), steps, mask=masks)

    actions, masks, is_first = (np.reshape(x, (80, -1)).T for x in (actions, masks, is_first))
    assert masks.all() == (mode != "NextStep")
    expected = [
        step
        for i, mask in enumerate(masks)
        for step in generate_reference_steps(make_sub_env(), 7 + i, actions[i][mask])
    ]
    assert any(s.terminated for s in expected) and any(s.truncated for s in expected)
    assert_contents_equal(buffer, expected)
    is_episode_start = [
        i == 0 for episode in replay.episodes(buffer) for i in range(episode.length)
    ]
    np.testing.assert_array_equal(is_first[masks], is_episode_start)


@pytest.mark.parametrize("is_slippery", [True, False])
def test_final_obs_that_equals_the_first_causes_no_warning(is_slippery):
    options = {"is_slippery": is_slippery, "max_episode_steps": 2}
    env = GymnasiumAdapter(gymnasium.make_vec("FrozenLake-v1", 3, "sync", **options))
    env.reset(seed=0)
    # Moving up never leaves the first row, and without slipping never leaves the start.
    steps, masks = stack_steps([env.step([3, 3, 3]) for _ in range(80)])
    assert (steps.truncated & (steps.next_obs == 0)).sum() > 30
    get_stats_without_warning(
        replay.add(replay.init(env.example, 300, num_envs=3), steps, mask=masks)
    )


def test_step_before_reset_is_rejected():
    with pytest.raises(ValueError, match="Call reset"):
        GymnasiumAdapter(gymnasium.make("CartPole-v1")).step(0)


class Counter(gymnasium.Env):
    """Counts to 3 in one array, which a reset overwrites. `overrides` replace outputs of `step`."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, **overrides):
        self.observation_space = space or spaces.Box(0, 9, (1,))
        self.x, self.overrides = np.zeros(1, self.observation_space.dtype or int), overrides
        self.info = {"count": self.x}

    def reset(self, *, seed=None, options=None):
        self.x[:] = 0
        return self.x, self.info

    def step(self, action):
        self.x += 1
        step = {"obs": self.x, "reward": 1.0, "terminated": False, "truncated": self.x[0] == 3}
        return *(step | self.overrides).values(), self.info


def make_adapter(mode, make_sub_env, num_envs=2):
    """Returns an adapter, and an action for it. A mode ending in "List" has a list for `info`."""
    if mode == "single":
        return GymnasiumAdapter(make_sub_env()), 0
    env = gymnasium.vector.SyncVectorEnv(
        [make_sub_env] * num_envs, autoreset_mode=mode.removesuffix("List")
    )
    env = gymnasium.wrappers.vector.DictInfoToList(env) if mode.endswith("List") else env
    return GymnasiumAdapter(env), np.zeros(num_envs, int)


def collect_obs_pairs(env, action, count):
    """Returns the first environment's `obs` and `next_obs` in the unmasked steps."""
    env.reset(seed=0)
    steps = [env.step(action) for _ in range(count)]
    return [(s.obs.flat[0], s.next_obs.flat[0]) for s, mask in steps if mask.flat[0]]


MODES = ["single", "NextStep", "SameStep", "Disabled", "SameStepList", "DisabledList"]
EXPECTED_PAIRS = [(0, 1), (1, 2), (2, 3), (0, 1)]


@pytest.mark.parametrize("mode", MODES)
def test_final_obs_is_copied_before_a_reset_overwrites_it(mode):
    assert collect_obs_pairs(*make_adapter(mode, Counter), 5)[:4] == EXPECTED_PAIRS


def test_make_env_keeps_the_final_obs(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", Counter, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
    assert collect_obs_pairs(make_env(Settings("gymnasium:Own-v0"), 2), [0, 0], 4) == EXPECTED_PAIRS


@pytest.mark.parametrize("is_masked", [False, True])
def test_make_env_finds_a_mask_without_an_extra_environment(is_masked, monkeypatch):
    created = []

    def make_sub_env():
        created.append(env := Counter())
        env.info = {"action_mask": np.int8([0, 1])} if is_masked else {}
        return env

    spec = gymnasium.envs.registration.EnvSpec("Own-v0", make_sub_env, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
    obs = make_env(Settings("gymnasium:Own-v0"), 2).reset(seed=0)
    assert len(created) == 2 and isinstance(obs, dict) == is_masked
    assert not is_masked or obs["action_mask"].tolist() == [[False, True]] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_async_env_that_overwrites_the_final_obs_is_rejected():
    def run_async_env(make_sub_env):
        env = gymnasium.vector.AsyncVectorEnv([make_sub_env], autoreset_mode="SameStep")
        with contextlib.closing(GymnasiumAdapter(env)) as env:
            return collect_obs_pairs(env, [0], 4)

    with pytest.raises(ValueError, match="loses the final observation"):
        run_async_env(Counter)
    # Here the final observation equals the first by coincidence.
    wrap = gymnasium.wrappers.TransformObservation
    assert run_async_env(lambda: wrap(Counter(), lambda x: x % 3, None)) == [
        (0, 1),
        (1, 2),
        (2, 0),
        (0, 1),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_info_belongs_to_the_current_obs(mode):
    limits = iter([3, 4])  # The episodes end at different steps, and sometimes together.
    name = next(name for name in gymnasium.registry if name.startswith("Taxi-"))

    def make_sub_env():
        return gymnasium.make(name, max_episode_steps=next(limits))

    (env, action), taxi = make_adapter(mode, make_sub_env), gymnasium.make(name).unwrapped

    def get_masks(info):
        return [x["action_mask"] for x in info] if isinstance(info, list) else info["action_mask"]

    env.reset(seed=0)
    for _ in range(24):
        env.step(action)
        expected = [taxi.action_mask(obs) for obs in np.ravel(env.obs)]
        np.testing.assert_array_equal(np.reshape(get_masks(env.info), (-1, 6)), expected)


@pytest.mark.parametrize("mode", ["single", "Disabled", "DisabledList"])
def test_final_info_is_kept_after_an_explicit_reset(mode):
    env, action = make_adapter(mode, Counter)
    collect_obs_pairs(env, action, 3)
    info = env.info[0] if mode.endswith("List") else env.info
    assert (info["count"].flat[0], info["final_info"]["count"].flat[0]) == (0, 3)


class Undeclared(gymnasium.vector.VectorEnv):
    """Autoresets in the same step, but declares no mode."""

    num_envs, single_action_space = 1, Counter.action_space
    single_observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, has_final_obs=True):
        self.inner, self.has_final_obs = Counter(), has_final_obs

    def reset(self, *, seed=None, options=None):
        return self.inner.reset()[0][None], {}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.inner.step(action[0])
        info = {"final_obs": [obs.copy()]} if truncated and self.has_final_obs else {}
        return (
            self.reset()[0] if truncated else obs[None],
            [reward],
            [terminated],
            [truncated],
            info,
        )


def test_autoreset_mode_must_be_declared_or_passed(monkeypatch):
    monkeypatch.setitem(gymnasium.vector.VectorEnv.metadata, "autoreset_mode", "NextStep")
    with pytest.raises(ValueError, match="Undeclared declares no autoreset mode"):
        GymnasiumAdapter(Undeclared())
    assert (
        collect_obs_pairs(GymnasiumAdapter(Undeclared(), autoreset_mode="SameStep"), [0], 4)
        == EXPECTED_PAIRS
    )
    with pytest.raises(ValueError, match='info has no "final_obs"'):
        collect_obs_pairs(GymnasiumAdapter(Undeclared(False), autoreset_mode="SameStep"), [0], 4)
    with pytest.raises(ValueError, match="must be one of"):
        GymnasiumAdapter(Undeclared(), autoreset_mode="same")
    with pytest.raises(ValueError, match="SyncVectorEnv uses 'NextStep'"):
        GymnasiumAdapter(gymnasium.vector.SyncVectorEnv([Counter]), autoreset_mode="SameStep")


@pytest.fixture(scope="module")
def gymnax_counter():
    """Returns gymnax's wrappers, and a gymnax environment that counts to 3."""
    pytest.importorskip("gymnax")
    from gymnax.environments import environment, spaces
    from gymnax.wrappers import gym

    class Count(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=3)

        def reset_env(self, key, params):
            return np.zeros(1, np.float32), environment.EnvState(0)

        def step_env(self, key, state, action, params):
            time = state.time + 1
            return time[None] * 1.0, environment.EnvState(time), 1.0, False, {}

        def action_space(self, params):
            return spaces.Discrete(2)

        def observation_space(self, params):
            return spaces.Box(0, 9, (1,))

    return gym, Count()


@pytest.mark.parametrize("mode", ["vector", "single", "SameStep"])
def test_gymnax_wrappers_keep_every_step_and_final_obs(gymnax_counter, mode):
    gym, count = gymnax_counter
    if mode == "vector":
        env, action = GymnasiumAdapter(gym.GymnaxToVectorGymWrapper(count, 2)), [0, 0]
    else:
        env, action = make_adapter(mode, lambda: gym.GymnaxToGymWrapper(count), 1)
    assert collect_obs_pairs(env, action, 4) == EXPECTED_PAIRS


def test_wrapper_that_bypasses_the_gymnax_final_obs_is_rejected(gymnax_counter):
    gym, count = gymnax_counter
    env = gymnasium.wrappers.TransformObservation(gym.GymnaxToGymWrapper(count), np.sqrt, None)
    with pytest.raises(ValueError, match="Make the wrapper change both"):
        collect_obs_pairs(GymnasiumAdapter(env), 0, 3)


BYTE, WIDE = spaces.Box(0, 255, (1,), np.uint8), spaces.Box(0, 2**62, (1,), np.int64)
INVALID_OUTPUTS = [
    (
        {"space": BYTE, "obs": np.array([0.5])},
        "is float64, but is stored as uint8.*observation space",
    ),
    ({"space": spaces.Box(0, 9, (1,), np.int8), "obs": [300]}, "holds 300"),
    ({"space": WIDE, "obs": np.array([1_700_000_000_001])}, "holds 1700000000001.*x64"),
    ({"obs": np.zeros(2)}, r"observation has shape \(2,\)"),
    ({"reward": np.ones(2)}, r"reward has shape \(2,\).*vector reward"),
    ({"reward": 1e300}, "reward holds 1e.300"),
    ({"terminated": np.nan}, "terminated holds NaN"),
    ({"space": spaces.Text(3)}, "observation_space is a Text space"),
    ({"space": spaces.Dict(path=spaces.Sequence(BYTE))}, r"\['path'\] is a Sequence space"),
    ({"space": spaces.Graph(BYTE, None)}, "is a Graph space"),
    ({"space": spaces.OneOf([BYTE, WIDE])}, "is a OneOf space"),
    ({"space": spaces.Dict(cell=BYTE)}, r"must be a dict with the keys \['cell'\]"),
]


@pytest.mark.parametrize("mode", ["single", "SameStep"])
@pytest.mark.parametrize(("overrides", "message"), INVALID_OUTPUTS)
def test_invalid_output_raises_a_usage_error(overrides, message, mode):
    with pytest.raises(UsageError, match=message):
        collect_obs_pairs(*make_adapter(mode, lambda: Counter(**overrides)), 1)


@pytest.mark.parametrize("mode", ["single", "SameStep"])
def test_reward_of_shape_1_becomes_a_scalar(mode):
    env, action = make_adapter(mode, lambda: Counter(reward=np.array([2.5])))
    env.reset()
    expected = np.full(np.shape(action), 2.5, np.float32)
    np.testing.assert_array_equal(env.step(action)[0].reward, expected, strict=True)


def test_action_is_validated_and_copied():
    class Clipping(Counter):
        action_space = spaces.Box(-1, 1, (1,), np.int8)

        def step(self, action):
            return super().step(action.clip(-1, 1, out=action))

    env, action = GymnasiumAdapter(Clipping()), np.array([5], np.int8)
    env.reset()
    step, _ = env.step(action)
    assert action == step.action == 5 and not np.shares_memory(action, step.action)
    with pytest.raises(ValueError, match="action holds 300"):
        env.step([300])
    with pytest.raises(TypeError, match="action is float64"):
        env.step([0.9])


@pytest.mark.slow
def test_command_trains_on_dict_observations_and_resumes(run_command):
    devices = f"--devices {min(2, jax.device_count())}"
    command = (
        f"train gymnasium:Walk-v0 {SMALL_RUN_FLAGS} --seeds 2 {devices} --frame-stack 2 --out a"
    )
    run_command(f"{command} --steps 2048 --learning-rate 0.03")
    before = read_metrics("a")
    run_command(f"train gymnasium:Walk-v0 --out a --resume --steps 2304 {devices}")
    assert read_metrics("a")[:-2] == before
    assert [row["eval_return"] for row in read_metrics("a")[-2:]] == [
        "0.0",
        "0.0",
    ]  # Standing still.
    assert float(before[0]["train_return"]) < -1
