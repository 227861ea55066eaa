"""The command on user-defined environments in the current directory."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

gymnasium = pytest.importorskip("gymnasium")
pytest.importorskip("gymnax")
from jaxreplay import dqn  # noqa: E402
from jaxreplay.train.agents import make_encoder  # noqa: E402
from jaxreplay.train.run_directory import RunDirectory  # noqa: E402
from jaxreplay.train.settings import Settings  # noqa: E402

spaces = gymnasium.spaces
MODULE = '''
import gymnasium, gymnax, jax.numpy as jnp, numpy as np
from gymnasium import spaces

class Painter(gymnasium.Env):
    """Returns `reward` for the action (1, 12) at each of three steps. Only (2, 10) is illegal."""

    observation_space = spaces.Box(0, 255, (6, 6, 3), np.uint8)
    action_space = spaces.MultiDiscrete([3, 3], start=[0, 10])
    info = {"action_mask": (np.int8([1, 1, 0]), np.int8([0, 1, 1]))}

    def __init__(self, reward):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.full((6, 6, 3), 9, np.uint8), self.info

    def step(self, action):
        assert action[0] != 2 and action[1] != 10
        self.time += 1
        obs = np.full((6, 6, 3), 50 * self.time, np.uint8)
        return obs, self.reward * (action.tolist() == [1, 12]), self.time == 3, False, self.info

gymnasium.register("Painter-v0", Painter)

class Balance(type(gymnax.make("CartPole-v1")[0])):
    def __init__(self, reward=1.0):
        super().__init__()
        self.reward = reward

    def step_env(self, *args):
        obs, state, _, done, info = super().step_env(*args)
        return obs, state, jnp.float32(self.reward), done, info
'''
SMALL = "--num-envs 4 --devices 1 --batch-size 16 --warmup-steps 32 --capacity 400 --out run"


@pytest.fixture(autouse=True)
def write_env_module(run_command, monkeypatch):
    Path("my_env.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_env", None)
    gymnasium.registry.pop("Painter-v0", None)


@pytest.mark.slow
def test_gymnasium_env_with_images_branches_and_a_mask_is_learned(run_command):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    imageio = pytest.importorskip("imageio.v3")
    flags = f"{SMALL} --frame-stack 2 --steps-per-update 4 --gradient-steps 3 --eval-every 200"
    run_command(f"train gymnasium:my_env:Painter-v0 --env-args reward=0.5 --steps 200 {flags}")
    run_command("train gymnasium:my_env:Painter-v0 --resume --out run --steps 400 --tensorboard")
    rows = RunDirectory(Path("run")).read_metrics()
    assert [int(row["updates"]) for row in rows] == [3 * 168 // 4, 3 * 368 // 4]
    logged = events.EventAccumulator("run/tensorboard/seed=0").Reload().Scalars("grad_norm")
    assert [x.step for x in logged] == [200, 400]
    np.testing.assert_allclose([x.value for x in logged], [float(x["grad_norm"]) for x in rows])

    assert "mean return 1.50" in run_command("eval run --episodes 2 --video clips/a.gif")
    frames = imageio.imread("clips/a.gif", index=None)
    assert frames.shape[1:3] == (240, 240) and frames[:, 0, 0, 0].tolist() == [9, 50, 100]


@pytest.mark.slow
def test_jax_env_receives_constructor_arguments_and_params(run_command, run_expecting_error):
    run_command(
        f"train my_env:Balance --env-args reward=2 max_steps_in_episode=4 --steps 64 {SMALL}"
    )
    assert "mean return 8.00" in run_command("eval run")
    Path("existing.gif").write_text("user data")
    assert "exists" in run_expecting_error("eval run --video existing.gif")
    Path("my_env.py").unlink()
    del sys.modules["my_env"]
    assert "no my_env.py" in run_expecting_error("eval run")


@pytest.mark.slow
def test_minatar_episode_is_recorded(run_command):
    imageio = pytest.importorskip("imageio.v2")
    from jaxreplay.train.presets import get_default_settings
    from jaxreplay.train.settings_file import to_json

    kernel = np.zeros((400, 6), np.float32)
    params = {"params": {"actions": {"kernel": kernel, "bias": kernel[0]}}}
    net, notes = (
        dqn.DQN(6, dqn.MLP(()), dueling=False),
        to_json(get_default_settings("Breakout-MinAtar")),
    )
    dqn.save_policy("policy", dqn.Policy(net, params, notes))
    assert "a.mp4 has 4 frames" in run_command(
        "eval policy --episodes 1 --video a.mp4 --video-steps 3"
    )
    with imageio.get_reader("a.mp4") as reader:
        first, second, *_ = map(np.int32, reader.iter_data())
    assert first.shape == (240, 240, 3) and np.abs(first - second).max() > 100


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("gymnasium:my_env:Painter-v0", "Pass arguments with --env-args"),
        ("gymnasium:my_env:Painter-v0 --env-args unknown=1", "Check --env-args"),
        ("gymnasium:my_env:Painter-v0 --env-args 1", "NAME=VALUE"),
        ("gymnasium:my_env.py:Painter-v0", "not a module name"),
        ("my_env:Painter", "write gymnasium:MODULE:ID"),
        ("builtins:print", "no class print"),
        ("CartPole-v1 --env-args unknown=1", "Check --env-args"),
    ],
)
def test_invalid_name_or_argument_is_rejected(command, message, run_expecting_error):
    assert message in run_expecting_error(f"train {command}")


def make_box(shape, high=255, dtype=np.uint8):
    return spaces.Box(0, high, shape, dtype)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (make_box((64, 64, 3)), dqn.NatureCNN(scale=255)),
        (make_box((3, 64, 64), 1, np.float32), dqn.NatureCNN(scale=1)),
        (make_box((24, 24)), dqn.ImpalaCNN(scale=255)),
        (make_box((7, 7, 3), 10), dqn.MinAtarCNN(scale=10)),
        (make_box((128,)), dqn.MLP((64, 64), (255,))),
        (
            spaces.Box(np.float32([-8, -np.inf, 0]), np.float32([2, 0, 3e38])),
            dqn.MLP((64, 64), (8, 1, 1) * 2),
        ),
        (
            spaces.Dict(b=make_box((7, 7, 3), 1), a=spaces.Discrete(3)),
            dqn.MLP((256,), (1,), (3, 0), encoders=(None, dqn.MinAtarCNN())),
        ),
        (
            spaces.Dict(b=spaces.MultiDiscrete(np.full((7, 7, 3), 4)), a=spaces.Discrete(3)),
            dqn.MLP((256,), (1,), (3, 0), encoders=(None, dqn.MinAtarCNN())),
        ),
    ],
)
def test_encoder_and_scale_are_derived_from_the_space(space, expected):
    obs = jax.tree.map(np.asarray, space.sample())
    encoder = make_encoder(Settings("", frame_stack=2), obs, space)
    assert encoder == expected
    stacks = jax.tree.map(lambda x: np.stack([x, x])[None], obs)
    assert jax.eval_shape(encoder.init_with_output, jax.random.key(0), stacks)[0].ndim == 2
