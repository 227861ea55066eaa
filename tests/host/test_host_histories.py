"""The random histories of `test_histories`, through a handle in memory and on disk."""

import jax
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.host import engine
from tests import histories, test_histories
from tests.histories import History, assert_identical, assert_same

pytestmark = pytest.mark.slow


class HandleAdapter:
    """Replaces `jaxreplay` in a history, whose state is then a handle."""

    def __init__(self, directory):
        self.directory = directory

    def init(self, *args, **options):
        return replay.HostBuffer(*args, directory=self.directory, **options)

    def __getattr__(self, name):
        def call_method(buffer, *args, donate=None, **options):
            if not hasattr(buffer, name):
                return getattr(replay, name)(buffer.state, *args, **options)
            args = args[1:] if name.startswith("sample") else args  # A handle takes no key.
            result = getattr(buffer, name)(*args, **options)
            return buffer if result is None else result

        return getattr(replay, name) if name[0].isupper() else call_method


STACK_OPTIONS = {"num_envs": 3, "frame_stack": 3, "min_mean_episode_length": 20, "evict": "episode"}


@pytest.fixture
def make_history(monkeypatch, tmp_path):
    def create_history(on_disk, capacity, **options):
        for module in (histories, test_histories):
            monkeypatch.setattr(module, "replay", HandleAdapter(tmp_path if on_disk else None))
        return History(0, capacity, **options)

    return create_history


@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "disk"])
def test_every_view_agrees_with_the_reference(make_history, on_disk, monkeypatch):
    history = make_history(on_disk, 33, **STACK_OPTIONS)
    batches = [history.sample()]
    for iteration in range(20):
        # Several writes of several signatures are pending at each read.
        for _ in range(4):
            match history.rng.integers(7):
                case 0 | 1:
                    history.add(14, masked=True)
                case 2 | 3 | 4:
                    history.add_to_one()
                case _:
                    history.update(batches[history.rng.integers(-min(3, len(batches)), 0)])
        batches.append(history.sample())
        history.check_listing()
        if on_disk:  # In memory, these readers cover no further code of the handle.
            test_histories.check_sequences(history, cross_episodes=False)
            test_histories.check_episodes(history)
        history.clear() if iteration == 10 else history.end_episodes()

    monkeypatch.setattr(
        engine, "_FUSION_THRESHOLD", 0
    )  # One program for both signatures and the read.
    for _ in range(10):
        for _ in range(3):
            history.add_to_one()
            history.update(batches[-1])
        batches.append(history.sample())
    history.check_listing()
    counts = history.reference.counts
    assert counts["steps_evicted_early"] and counts["priorities_stale"]
    priorities = np.array([step.priority for step in history.reference.steps])
    assert_same(replay.priorities(history.state.state), priorities)


def test_a_checkpoint_is_the_same_from_disk_and_from_memory_and_opens_in_both(tmp_path):
    history = History(0, 33, **STACK_OPTIONS)
    for _ in range(12):
        history.add_to_one()
    saved = jax.device_get(jax.tree.map(np.array, history.state))
    replay.save(tmp_path / "original", history.state)
    copied = replay.HostBuffer.from_state(history.state, directory=tmp_path / "a")
    loaded = replay.HostBuffer(histories.EXAMPLE, 33, directory=tmp_path / "b", **STACK_OPTIONS)
    loaded.load(tmp_path / "original")
    loaded.save(tmp_path / "resaved")
    assert_identical(replay.load(tmp_path / "resaved"), saved)

    # Running episodes continue, and share slots, only if the newest observations were restored.
    for env in range(3):
        steps = histories.stack_trees([history.make_next_step(env, 0) for _ in range(4)])
        history.state = replay.add(history.state, steps, env=env, donate=True)
        copied.add(steps, env=env)
        loaded.add(steps, env=env)
    assert_identical(copied.state, history.state)
    assert_identical(loaded.state, history.state)
