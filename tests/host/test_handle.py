"""Single calls of a handle: validation, copies, staleness and devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import assert_identical
from tests.host.counting import assert_rows_consistent, make_buffer, make_step
from tests.small import DEVICES, assert_frequencies


def test_invalid_arguments_raise_at_their_call_and_affect_no_other():
    buffer = make_buffer(3)
    index = buffer.sample(8).index
    buffer.add(make_step(0, 3), env=0)
    valid = make_step(0, 4)
    for error, message, call in [
        (
            ValueError,
            r"obs has shape \(3,\)",
            lambda: buffer.add(valid.replace(obs=[0] * 3), env=0),
        ),
        (ValueError, "num_envs=4", lambda: buffer.add(valid)),
        (ValueError, "does not fit", lambda: buffer.add(valid.replace(action=2**40), env=0)),
        (TypeError, "float", lambda: buffer.add(valid.replace(action=np.float32(1)), env=0)),
        (ValueError, "env must be below 4", lambda: buffer.add(valid, env=4)),
        (ValueError, "mask has shape", lambda: buffer.add(valid, env=0, mask=[1, 1])),
        (ValueError, "priority has shape", lambda: buffer.update_priorities(index, np.ones(3))),
        (TypeError, "jaxreplay.Index", lambda: buffer.update_priorities(np.arange(8), 1.0)),
        (ValueError, "beta", lambda: buffer.sample(8, beta=-1)),
        (ValueError, "gamma", lambda: buffer.sample(8, gamma=2)),
        (ValueError, "n_step must be", lambda: buffer.sample(8, n_step=0, max_n_step=3)),
        (TypeError, "nstep", lambda: buffer.sample(8, nstep=2)),
        (TypeError, "plain items", lambda: buffer.sample_items(8)),
        (TypeError, "under jit", lambda: jax.jit(lambda x: buffer.add(x, env=0))(valid)),
        (TypeError, "under jit", jax.jit(lambda: buffer.sample(8))),
        (TypeError, "batch_size", lambda: buffer.sample(None)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert buffer.size() == 4


def test_len_is_the_size_and_an_empty_handle_is_true():
    buffer = make_buffer()
    assert len(buffer) == 0 and buffer
    buffer.add(make_step(0, 0), env=0)
    assert len(buffer) == 1
    buffer.close()
    assert buffer


def test_a_handle_keeps_the_x64_mode_of_its_creator():
    with jax.enable_x64(True):
        buffer = replay.HostBuffer.from_state(replay.init_items(np.float64(0), 2))
        buffer.add(np.float64(0.1))
        assert buffer.sample_items(1).item.tolist() == [0.1]


def test_python_jax_and_wider_numpy_values_are_cast_as_add_casts_them():
    buffer = make_buffer()
    buffer.add(replay.Transition([0, 0], 0, 0.0, np.float64([0, 1]), False, 0, 0.0), env=0)
    buffer.add(jax.device_put(make_step(0, 1), DEVICES[1]), env=jnp.int32(0))
    buffer.add(make_step(0, 2).replace(obs=np.float32([2, 9, 0])[::-2]), env=0)  # Not contiguous.
    batch = buffer.sample(8)
    assert_rows_consistent(batch)
    assert set(batch.action) == {0, 1, 2} and buffer.stats().episodes_added == 1


def test_items_of_every_type_come_back_bit_for_bit_though_the_caller_reuses_its_arrays():
    rng = np.random.default_rng(0)
    sizes = {"uint8": 20_001, "int16": 3, "float32": 2, "bfloat16": 3, "complex64": 1, "int8": 0}
    item = {name: np.zeros(size, jnp.dtype(name)) for name, size in sizes.items()}
    buffer, added = replay.HostBuffer.from_state(replay.init_items(item, 150)), []
    for _ in range(150):  # More than one dispatch can run.
        for x in item.values():
            x.view(np.uint8)[:] = rng.integers(1, 100, x.nbytes)
        added.append(jax.tree.map(np.copy, item))
        buffer.add(item)
    # A stratified batch of as many rows as there are items holds each of them once.
    batch = buffer.sample_items(150)
    order = np.argsort(batch.index.number)
    for name, x in batch.item.items():
        assert x.dtype == item[name].dtype
        assert x[order].tobytes() == np.stack([old[name] for old in added]).tobytes()


@pytest.mark.parametrize("on_disk", [False, True])
def test_input_and_output_states_are_never_mutated(on_disk, tmp_path):
    first = make_buffer(3, directory=tmp_path if on_disk else None)
    state = first.state
    before = jax.tree.map(np.array, state)
    second = replay.HostBuffer.from_state(state)
    for buffer in (first, second):
        buffer.add(make_step(0, 3), env=0)
        assert buffer.size() == 4
    assert_identical(state, before)
    assert_identical(first.state, second.state)


@pytest.mark.parametrize("prefetch", [0, 8])
def test_draws_follow_the_priorities_and_the_seed(prefetch):
    def sample_actions(seed):
        buffer = make_buffer(3, alpha=1.0, seed=seed, prefetch=prefetch)
        buffer.update_priorities(replay.index_at(buffer.state, np.arange(3)), [1, 2, 4])
        return np.stack([buffer.sample(8).action for _ in range(200)])

    first = sample_actions(0)
    assert_frequencies(first, [1, 2, 4])
    # The second eighth of the total mass holds the first step with probability 1 / 7.
    assert_frequencies(np.sort(first)[:, 1], [1, 6])
    assert (first == sample_actions(0)).all() and (first != sample_actions(1)).any()


@pytest.mark.parametrize("prefetch", [0, 1, 7])
def test_a_batch_is_at_most_prefetch_calls_stale(prefetch):
    buffer, lags = make_buffer(prefetch=prefetch), []
    assert not buffer.sample(8).valid.any()
    for number in range(40):
        buffer.add(make_step(0, number), env=0)
        gamma = 0.5 if number % 13 < 10 else 0.25
        batch = buffer.sample(8, gamma=gamma, beta=number / 40)
        assert (batch.discount == gamma * ~batch.terminated).all()
        lags.append(number + 1 - round(1 / batch.probability[0]))
    assert min(lags) == 0 and max(lags) == prefetch


def test_changing_traced_options_compiles_nothing():
    buffer, compiled = make_buffer(5), set()
    for number in range(1, 4):
        options = {"gamma": 1 / number, "beta": 1 / number, "n_step": number, "max_n_step": 3}
        batch = buffer.sample(8, rule=replay.Recent(number), **options)
        assert batch.action.min() >= 5 - number
        np.testing.assert_allclose(batch.discount, (1 / number) ** (5.0 - batch.action), 1e-6)
        compiled.add(buffer._engine.cache.get_program.cache_info().misses)
    assert len(compiled) == 1


@pytest.mark.slow
def test_batches_arrive_on_the_learners_device_while_the_state_stays_on_its_own():
    state_device, batch_device = DEVICES[1], DEVICES[0]
    buffer = make_buffer(3, device=state_device, batch_device=batch_device, prefetch=8)
    batch = buffer.sample(8)
    assert {x.device for x in jax.tree.leaves(batch)} == {batch_device}
    assert_rows_consistent(batch)
    buffer.update_priorities(batch.index, batch.weight + 1)
    assert {x.device for x in jax.tree.leaves(buffer.state)} == {state_device}
    assert replay.priorities(buffer.state).tolist() == [2, 2, 2]


@pytest.mark.slow
def test_a_handle_of_items_loads_a_merged_buffer_and_continues(tmp_path):
    part = replay.add(replay.init_items(0, 2), np.int32([1, 2]))
    merged = replay.merge([part, part], capacity=5)
    replay.save(tmp_path / "merged", merged)
    buffer = replay.HostBuffer.from_state(replay.init_items(0, 5))
    buffer.load(tmp_path / "merged")
    buffer.add(3)
    assert_identical(buffer.state, replay.add(merged, 3))


@pytest.mark.slow
def test_hindsight_relabels_through_a_handle():
    goals = replay.Goals(lambda x: x[1], lambda x, goal: x.at[0].set(goal), lambda x: x.obs[0])
    batch = make_buffer(3).sample_hindsight(8, goals, strategy="final", ratio=1.0)
    assert (batch.obs[:, 0] == 3).all() and (batch.reward == 3).all()
