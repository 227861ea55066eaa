import contextlib
import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay import dqn
from jaxreplay.train import AtariAdapter
from jaxreplay.train.environments import make_env
from jaxreplay.train.errors import UsageError
from jaxreplay.train.evaluation import Evaluator
from jaxreplay.train.presets import get_default_settings
from tests.train.rollouts import get_stats_without_warning, read_metrics, stack_steps

ale_py = pytest.importorskip("ale_py")
gymnasium = pytest.importorskip("gymnasium")

BREAKOUT, NOOP, FIRE, STEP_COUNT = "ALE/Breakout-v5", 0, 1, 400


def collect_both(game, ale_options, **adapter_options):
    """Runs two games through the adapter and a buffer, and the second also through ale-py alone.

    Returns the second game's steps from the buffer, those from ale-py, and where a life was lost.
    """
    env = AtariAdapter(game, 2, **ale_options, **adapter_options)
    reference = gymnasium.make_vec(
        game, 1, autoreset_mode="SameStep", reward_clipping=False, **ale_options
    )
    env.reset(seed=3)
    (obs, info), steps, expected, is_life_lost = reference.reset(seed=4), [], [], []
    for action in np.random.default_rng(0).integers(env.action_space.n, size=(STEP_COUNT, 2)):
        step, mask = env.step(action)
        assert mask.all()
        steps.append(step)
        lives = info["lives"][0]
        next_obs, reward, terminated, truncated, info = reference.step(action[1:])
        final_obs = info["final_obs"] if terminated[0] or truncated[0] else next_obs
        expected.append(
            replay.Transition(obs, action[1:], reward, final_obs, terminated, truncated)
        )
        is_life_lost.append(info["lives"][0] < lives)
        obs = next_obs
    buffer = replay.init(env.example, 2 * STEP_COUNT, num_envs=2, frame_stack=4)
    buffer = replay.add(buffer, stack_steps(steps), donate=True)
    get_stats_without_warning(buffer)
    stored = replay.get(buffer, replay.index_at(buffer, STEP_COUNT + np.arange(STEP_COUNT)))
    return stored, jax.tree.map(lambda *x: np.concatenate(x), *expected), np.array(is_life_lost)


def run_first_episode(env, action):
    """Repeats `action` in one game until its episode ends. Returns the last step and the length."""
    with contextlib.closing(env):
        env.reset(seed=0)
        for length in range(1, STEP_COUNT):
            step, _ = env.step([action])
            if env.is_first[0]:
                return step, length
    pytest.fail("The episode did not end.")


@pytest.mark.slow
@pytest.mark.parametrize(("frame_limit", "flag"), [(300, "truncated"), (108_000, "terminated")])
def test_stacks_equal_those_of_ale(frame_limit, flag):
    stored, expected, _ = collect_both(BREAKOUT, {"max_num_frames_per_episode": frame_limit})
    assert getattr(expected, flag).any()
    for field in ("obs", "action", "reward", "next_obs", "terminated", "truncated"):
        np.testing.assert_array_equal(getattr(stored, field), getattr(expected, field))


@pytest.mark.slow_except("life_loss")
@pytest.mark.parametrize("option", ["life_loss", "life_loss_info"])
def test_lost_life_ends_the_episode_without_a_warning(option):
    stored, expected, is_life_lost = collect_both(BREAKOUT, {}, **{option: True})
    assert is_life_lost.sum() >= 8 and expected.terminated.any()
    np.testing.assert_array_equal(stored.terminated, expected.terminated | is_life_lost)
    np.testing.assert_array_equal(stored.truncated, is_life_lost)
    np.testing.assert_array_equal(stored.next_obs[:, -1], expected.next_obs[:, -1])
    is_in_life = np.arange(3, -1, -1)[None] <= np.asarray(stored.episode_step)[:, None]
    np.testing.assert_array_equal(stored.obs, expected.obs * is_in_life[..., None, None])


@pytest.mark.slow
def test_rewards_are_clipped():
    stored, expected, _ = collect_both("ALE/SpaceInvaders-v5", {}, clip_rewards=True)
    assert expected.reward.max() > 1
    np.testing.assert_array_equal(stored.reward, expected.reward.clip(-1, 1))


def test_life_lost_at_the_frame_limit_is_terminal():
    _, life_length = run_first_episode(AtariAdapter(BREAKOUT, 1, life_loss=True), FIRE)
    for length in (life_length - 1, life_length):
        env = AtariAdapter(BREAKOUT, 1, life_loss=True, max_num_frames_per_episode=4 * length)
        step, actual_length = run_first_episode(env, FIRE)
        assert actual_length == length and step.truncated[0]
        assert step.terminated[0] == (length == life_length)


@pytest.mark.parametrize("env_args", [(), ("frameskip=2",)])
def test_max_episode_steps_counts_steps_at_any_frame_skip(env_args):
    settings = dataclasses.replace(
        get_default_settings(BREAKOUT), max_episode_steps=6, env_args=env_args
    )
    assert run_first_episode(make_env(settings, 1), NOOP)[1] == 6


def test_invalid_frame_skip_is_rejected():
    settings = dataclasses.replace(
        get_default_settings(BREAKOUT), max_episode_steps=6, env_args=("frameskip=a",)
    )
    with pytest.raises(UsageError, match="frameskip"):
        make_env(settings, 1)


@pytest.mark.parametrize("env_args", [(), ("episodic_life=True", "life_loss_info=true")])
def test_evaluation_plays_all_lives_with_a_policy_that_never_fires(env_args, monkeypatch):
    settings = dataclasses.replace(
        get_default_settings(BREAKOUT),
        eval_episodes=1,
        eval_max_steps=2000,
        life_loss=True,
        env_args=env_args,
    )
    evaluator, lives, terminated = Evaluator(settings), set(), []

    def record_step(action, step_env=evaluator.env.step):
        lives.add(evaluator.env.info["lives"][0])
        step, mask = step_env(action)
        terminated.append(step.terminated[0])
        return step, mask

    monkeypatch.setattr(evaluator.env, "step", record_step)
    net = dqn.DQN(4, lambda obs: np.zeros((1, 1), np.float32), dueling=False)
    weights = {"kernel": np.zeros((1, 4), np.float32), "bias": np.float32([1, 0, 0, 0])}
    evaluator(dqn.Policy(net, {"params": {"actions": weights}}), 0, 0)
    assert terminated[-1] and lives == {1, 2, 3, 4, 5}


@pytest.mark.slow
def test_command_trains_on_pong(run_command):
    run_command(
        "train ALE/Pong-v5 --steps 64 --num-envs 2 --capacity 64 --warmup-steps 48 --batch-size 2 "
        "--hidden 8 --eval-max-steps 3 --devices 1 --out a"
    )
    (row,) = read_metrics("a")
    assert row["updates"] == "4" and abs(float(row["loss"]) - np.log(51)) < 0.2
