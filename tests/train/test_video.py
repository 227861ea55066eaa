"""Tests of `eval --video` for each kind of environment."""

import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

gymnasium = pytest.importorskip("gymnasium")
imageio = pytest.importorskip("imageio.v3")
gymnax_spaces = pytest.importorskip("gymnax.environments.spaces")
from gymnax.environments.environment import EnvParams  # noqa: E402

from jaxreplay import dqn  # noqa: E402
from jaxreplay.train.settings import Settings  # noqa: E402
from jaxreplay.train.settings_file import to_json  # noqa: E402


def save_policy(env, obs_size):
    """Saves a policy for two actions that always takes the first."""
    kernel = np.zeros((obs_size, 2), np.float32)
    params = {"params": {"actions": {"kernel": kernel, "bias": kernel[0]}}}
    net = dqn.DQN(2, dqn.MLP(()), dueling=False)
    dqn.save_policy("policy", dqn.Policy(net, params, to_json(Settings(env))))


def record_frames(run_command, env, obs_size, steps=10):
    save_policy(env, obs_size)
    run_command(f"eval policy --episodes 1 --video a.gif --video-steps {steps}")
    return imageio.imread("a.gif", index=None)[..., :3]


@pytest.fixture
def register_env(monkeypatch):
    """Registers a Gymnasium environment of three steps that always shows one observation."""

    def register_env(obs, render_modes=()):
        class ConstantEnv(gymnasium.Env):
            action_space = gymnasium.spaces.Discrete(2)
            observation_space = gymnasium.spaces.Box(0, 255, obs.shape, obs.dtype)
            metadata = {"render_modes": render_modes}  # noqa: RUF012

            def __init__(self, render_mode=None):
                self.render_mode = render_mode

            def reset(self, *, seed=None, options=None):
                self.time = 0
                return obs, {}

            def step(self, action):
                self.time += 1
                return obs, 0.0, self.time == 3, False, {}

            def render(self):
                return np.full((60, 120, 3), (10 * self.time, 200, 0), np.uint8)

        spec = gymnasium.envs.registration.EnvSpec(
            "ConstantEnv-v0", ConstantEnv, disable_env_checker=True
        )
        monkeypatch.setitem(gymnasium.registry, "ConstantEnv-v0", spec)
        return "gymnasium:ConstantEnv-v0", obs.size

    return register_env


def test_gymnasium_rendering_takes_precedence_over_the_observation(run_command, register_env):
    frames = record_frames(
        run_command, *register_env(np.full((4, 4, 3), 99, np.uint8), ["rgb_array"])
    )
    assert frames.shape == (3, 120, 240, 3)
    assert frames[:, 0, 0].tolist() == [[0, 200, 0], [10, 200, 0], [20, 200, 0]]


@pytest.mark.parametrize(
    "shape", [(6, 16, 24), (16, 24, 6), (4, 6, 20)], ids=["channels-first", "channels-last", "grid"]
)
def test_observation_is_rendered_in_the_encoder_axis_order(run_command, register_env, shape):
    # Each image has an aspect ratio of 3:2.
    assert record_frames(run_command, *register_env(np.ones(shape, np.uint8))).shape[1:3] == (
        160,
        240,
    )


def test_env_without_an_image_is_rejected(run_command, register_env, capsys, tmp_path):
    save_policy(*register_env(np.ones(4, np.uint8)))
    with pytest.raises(SystemExit, match="2"):
        run_command("eval policy --episodes 1 --video a.gif")
    assert "nothing to record" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["policy"]


@pytest.mark.slow
def test_gymnax_cart_is_rendered_moving_in_the_action_direction(run_command):
    pytest.importorskip("pygame")
    frames = record_frames(run_command, "CartPole-v1", 4, steps=6)
    assert frames.shape[1:] == (400, 600, 3)
    # Row 310 crosses the black cart, which is 50 pixels wide, just below the track.
    first, last = (np.flatnonzero(frame[310].max(axis=-1) < 50) for frame in frames[[0, -1]])
    assert abs(len(first) - 50) < 3 and last.mean() < first.mean() - 4


class Clock:
    """Has gymnax's interface without deriving from its class. An episode has two steps."""

    default_params = EnvParams()

    def reset(self, key, params):
        return jnp.zeros(1), jnp.int32(0)

    def step(self, key, time, action, params):
        obs = jnp.zeros(1)
        return obs, (time + 1) % 2, 0.0, time == 1, False, {"final_observation": obs}

    def action_space(self, params):
        return gymnax_spaces.Discrete(2)

    def observation_space(self, params):
        return gymnax_spaces.Box(0, 1, (1,))

    def render(self, time, params):
        return np.full((8, 8, 3), (10 * int(time), 200, 0), np.uint8)


def test_jax_env_is_recorded_with_its_render_method(run_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "clock", types.SimpleNamespace(Clock=Clock, __spec__=None))
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert record_frames(run_command, "clock:Clock", 1)[:, 0, 0].tolist() == [
        [0, 200, 0],
        [10, 200, 0],
    ]
