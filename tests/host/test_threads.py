"""Actors and learners in threads, the rate limit, and closing."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.host import limiter
from tests.host.counting import CAPACITY, ENV_COUNT, assert_rows_consistent, make_buffer, make_step


def assert_contiguous(state):
    """Asserts that each environment holds its first steps in order, and returns the sizes."""
    steps, sizes = replay.contents(state), np.asarray(replay.size(state, per_env=True))
    assert_rows_consistent(steps)
    np.testing.assert_array_equal(steps.reward, np.repeat(np.arange(ENV_COUNT), sizes))
    np.testing.assert_array_equal(steps.action, np.concatenate([np.arange(n) for n in sizes]))
    assert replay.stats(state).episodes_interrupted == 0
    return sizes.tolist()


@pytest.mark.slow_except("True-8")
@pytest.mark.parametrize(("on_disk", "prefetch"), [(False, 0), (True, 8)])
def test_threads_lose_and_reorder_no_step_while_the_buffer_is_saved(tmp_path, on_disk, prefetch):
    count, limit = 400, replay.RateLimit(ratio=1, min_size=16, tolerance=16, timeout=60)
    directory = tmp_path / "frames" if on_disk else None
    buffer = make_buffer(seed=1, prefetch=prefetch, rate_limit=limit, directory=directory)

    def run_actor(env):
        for number in range(count):
            buffer.add(make_step(env, number), env=env)

    def run_learner(name):
        drawn = set()
        for number in range((ENV_COUNT * count - 16) // 16):
            assert_rows_consistent(batch := buffer.sample(8))
            buffer.update_priorities(batch.index, np.float32(2 + batch.action))
            drawn |= set(zip(batch.reward.tolist(), batch.action.tolist(), strict=True))
            if number == 30:
                buffer.save(tmp_path / name)
        return drawn

    with ThreadPoolExecutor(ENV_COUNT + 2) as pool, buffer:
        learners = [pool.submit(run_learner, name) for name in "ab"]
        list(pool.map(run_actor, range(ENV_COUNT)))
        drawn = set.union(*(learner.result() for learner in learners))
        state = buffer.state
    assert assert_contiguous(state) == [count] * ENV_COUNT
    updated = np.zeros((ENV_COUNT, count), bool)
    updated[tuple(np.int32(list(drawn)).T)] = True
    priorities = replay.priorities(state).reshape(ENV_COUNT, count)
    np.testing.assert_array_equal(priorities[updated], 2 + np.nonzero(updated)[1])
    saved = min(sum(assert_contiguous(replay.load(tmp_path / name))) for name in "ab")
    # The first save came after 31 to 62 batches, and each thread may be one call ahead.
    assert 31 * 8 - 2 * 8 <= saved <= 2 * 31 * 8 + 2 * 16 + ENV_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_load_replaces_the_contents_while_an_actor_runs(tmp_path, on_disk):
    make_buffer(5).save(tmp_path / "saved")
    buffer = make_buffer(9, prefetch=8, directory=tmp_path / "frames" if on_disk else None)
    started, loaded = threading.Event(), threading.Event()
    buffer.sample(8)

    def run_actor():
        number = 0
        while not loaded.wait(0.001):
            buffer.add(make_step(1, number), env=1)
            number += 1
            started.set()
        buffer.add(make_step(1, number), env=1)
        return number

    with ThreadPoolExecutor(1) as pool:
        actor = pool.submit(run_actor)
        try:
            assert started.wait(60)
            buffer.load(tmp_path / "saved")
        finally:
            loaded.set()
    steps, batch = replay.contents(buffer.state), buffer.sample(8)
    assert_rows_consistent(steps)
    first = steps.action[5]
    assert first > 0 and steps.action.tolist() == [*range(5), *range(first, actor.result() + 1)]
    assert (batch.action[batch.reward == 0] < 5).all()  # None was drawn ahead of the load.


def test_a_write_while_the_worker_is_busy_is_copied_and_keeps_its_order(tmp_path):
    buffer, resume = make_buffer(2, directory=tmp_path), threading.Event()
    buffer.size()
    task = buffer._worker.submit(resume.wait, 60)
    buffer.add(reused := make_step(0, 2), env=0)
    reused.next_obs[:] = -1
    resume.set()
    buffer.add(make_step(0, 3), env=0)
    assert task.get_result() and assert_contiguous(buffer.state) == [4, 0, 0, 0]


def test_the_limit_holds_the_ratio_and_a_call_that_times_out_does_nothing():
    buffer = make_buffer(
        2, rate_limit=replay.RateLimit(ratio=4, min_size=3, tolerance=6, timeout=0)
    )
    with pytest.raises(TimeoutError, match="2 of min_size=3"):
        buffer.sample(8)
    buffer.add(make_step(0, 2), env=0, mask=False)
    for number in (2, 3, 4):  # The learner is then behind by 0, 4 and 8.
        buffer.add(make_step(0, number), env=0)
    with pytest.raises(TimeoutError, match=r"Adding waited .* learner"):
        buffer.add(make_step(0, 5), env=0)
    for _ in range(2):
        buffer.sample(8)
    with pytest.raises(TimeoutError, match=r"Sampling waited .* 16 steps were sampled and 5 added"):
        buffer.sample(8)
    buffer.add(make_step(0, 5), env=0)
    assert buffer.sample(8).valid.all() and buffer.size() == 6


def test_a_limit_that_could_never_be_met_is_rejected():
    with pytest.raises(ValueError, match="Lower min_size"):
        make_buffer(rate_limit=replay.RateLimit(1, min_size=CAPACITY + 1))
    with pytest.raises(ValueError, match="ratio must be"):
        replay.RateLimit(0)


@pytest.mark.parametrize("side", ["actors", "learners"])
def test_closing_wakes_every_waiting_thread(side, monkeypatch):
    limit = replay.RateLimit(ratio=1, tolerance=0, timeout=60)
    buffer, waiting = make_buffer(2 * (side == "actors"), rate_limit=limit), queue.Queue()

    def record_waiter(create_waiter=limiter.create_waiter):
        waiting.put(None)
        return create_waiter()

    monkeypatch.setattr(limiter, "create_waiter", record_waiter)
    call = (
        (lambda: buffer.add(make_step(1, 0), env=1))
        if side == "actors"
        else lambda: buffer.sample(8)
    )
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(call) for _ in range(3)]
        for _ in calls:
            waiting.get(timeout=60)
        buffer.close()
    assert all(isinstance(x.exception(), replay.ClosedError) for x in calls)
    buffer.close()
    with pytest.raises(replay.ClosedError):
        buffer.size()
