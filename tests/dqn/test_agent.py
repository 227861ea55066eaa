import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxreplay import dqn
from tests.dqn.batches import assert_close, assert_equal, make_random_batch, make_random_sequences

KEY, NET, BATCH = jax.random.key(0), dqn.DQN(3, dqn.MLP((8,))), make_random_batch(0)


def are_equal(a, b):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, a, b)))


@pytest.mark.slow
def test_the_target_period_counts_updates_not_steps():
    agent = dqn.Agent(NET, target_period=6)
    state = agent.init(KEY, BATCH.obs[:1])
    act, update = jax.jit(agent.act), jax.jit(agent.update, donate_argnums=0)
    synced = []
    for step in range(1, 81):
        state, _ = act(state, KEY, BATCH.obs[:1])
        if step % 4 == 0:
            state, _ = update(state, BATCH)
            synced += [step // 4] * are_equal(state.params, state.target_params)
    assert synced == [6, 12, 18]
    assert (state.steps, state.updates, state.sampled_steps) == (80, 20, 240)


def test_the_target_copies_every_collection():
    old = {"params": jnp.array([jnp.nan]), "batch_stats": jnp.zeros(2), "count": jnp.array(1)}
    new = {"params": jnp.array([0.1]), "batch_stats": jnp.array([1.0, 3.0]), "count": jnp.array(8)}
    assert_equal(dqn.update_target(old, new), new)
    half = dqn.update_target(old, new, tau=0.5)
    assert (half["batch_stats"].tolist(), half["count"], half["count"].dtype) == (
        [0.5, 1.5],
        8,
        jnp.int32,
    )


@pytest.mark.slow
def test_only_the_params_collection_is_trained():
    encoder = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
    agent = dqn.Agent(dqn.DQN(3, encoder))
    before = agent.init(KEY, BATCH.obs)
    after, _ = jax.jit(agent.update)(before, BATCH)
    assert are_equal(after.params["batch_stats"], before.params["batch_stats"])
    assert not are_equal(after.params["params"], before.params["params"])


def test_a_batch_with_no_valid_row_changes_nothing():
    agent = dqn.Agent(NET, optax.adamw(0.1, weight_decay=0.5), target_period=1, tau=0.5)
    update = jax.jit(agent.update)
    state, _ = update(agent.init(KEY, BATCH.obs), BATCH)
    assert_equal(update(state, jax.tree.map(np.zeros_like, BATCH))[0], state)


def test_an_update_is_a_gradient_descent_step():
    agent = dqn.Agent(NET, optax.sgd(0.5))
    state = agent.init(KEY, BATCH.obs)
    grads = jax.jit(jax.grad(lambda p: dqn.loss(NET, p, state.target_params, BATCH)[0]))(
        state.params
    )
    expected = jax.tree.map(lambda p, g: p - 0.5 * g, state.params, grads)
    assert_close(jax.jit(agent.update)(state, BATCH)[0].params, expected)


def test_exploration_is_uniform_over_legal_actions():
    q_values = jnp.tile(jnp.array([[5.0, -jnp.inf, 7.0, 6.0]]), (30_000, 1))
    frequencies = np.bincount(dqn.epsilon_greedy(KEY, q_values, 0.3), minlength=4) / 30_000
    assert frequencies[1] == 0
    np.testing.assert_allclose(frequencies, [0.1, 0, 0.8, 0.1], atol=0.01)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (0.25, [0.25] * 4),
        (optax.linear_schedule(1.0, 0.0, 20), [1, 0.5, 0.25, 0]),
        ([(10, 1), (20, 0), (30, 0.5)], [1, 1, 0.5, 0.5]),
        (np.array([(0, 1), (10, 1), (10, 0.5)]), [1, 0.5, 0.5, 0.5]),
    ],
)
def test_schedules_follow_the_environment_steps(schedule, expected):
    agent = dqn.Agent(NET, epsilon=schedule, beta=schedule)
    states = [dqn.AgentState(*[None] * 4, jnp.int32(steps), 0, 0) for steps in (0, 10, 15, 99)]
    assert_close([agent.epsilon_at(state) for state in states], expected)
    assert_close([agent.beta_at(state) for state in states], expected)


def test_the_step_counter_saturates():
    agent = dqn.Agent(NET)
    state = agent.init(KEY, BATCH.obs).replace(steps=jnp.int32(2**31 - 5))
    assert jax.jit(agent.act)(state, KEY, BATCH.obs)[0].steps == 2**31 - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 1.5}, "epsilon must be in"),
        ({"epsilon": [(5, 1), (0, 0)]}, "ascending order"),
        ({"beta": [0.4, 1.0]}, "A schedule is"),
        ({"tau": -1}, "tau must be in"),
        ({"target_period": 0}, "target_period must be"),
    ],
)
def test_invalid_hyperparameters_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        dqn.Agent(NET, **options)


@pytest.mark.slow
def test_each_member_of_a_sweep_equals_a_single_run():
    def run_step(epsilon, tau, learning_rate):
        agent = dqn.Agent(NET, optax.adam(learning_rate), [(0, epsilon), (99, 0)], 0.4, 1, tau)
        state, action = agent.act(agent.init(KEY, BATCH.obs), KEY, BATCH.obs)
        return agent.update(state, BATCH)[0], action

    sweep = np.float32([[0.0, 0.1, 1e-3], [1.0, 1.0, 1e-1]])
    mapped, single = jax.jit(jax.vmap(run_step))(*sweep.T), jax.jit(run_step)
    for i, values in enumerate(sweep):
        assert_close(jax.tree.map(lambda x, i=i: x[i], mapped), single(*values), 1e-4)


@pytest.mark.slow_except("False-shard_map")
@pytest.mark.parametrize("mapping", ["shard_map", "vmap"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_shards_update_like_one_agent_on_all_rows(mapping, recurrent):
    net = dqn.DQN(3, dqn.Recurrent(dqn.MLP((8,)), 4)) if recurrent else NET
    batch = make_random_sequences(0, row_count=12) if recurrent else BATCH
    is_valid = np.arange(12) >= 3  # The first shard is empty.
    batch = batch.replace(valid=is_valid, weight=batch.weight * is_valid)
    single, sharded = (dqn.Agent(net, optax.sgd(0.5), axis_name=name) for name in (None, "x"))
    state = single.init(KEY, BATCH.obs)

    def update(state, batch):
        return sharded.update(state, batch)[0]

    if mapping == "shard_map":
        mesh = Mesh(jax.devices("cpu")[:4], "x")
        mapped = jax.jit(jax.shard_map(update, mesh=mesh, in_specs=(P(), P("x")), out_specs=P()))(
            jax.device_get(state), batch
        )
    else:
        shards = jax.tree.map(lambda x: x.reshape(4, 3, *x.shape[1:]), batch)
        mapped = jax.jit(jax.vmap(update, (None, 0), None, axis_name="x"))(state, shards)
    valid_rows = jax.tree.map(lambda x: x[3:], batch)
    assert_close(mapped.params, jax.jit(single.update)(state, valid_rows)[0].params)


@pytest.mark.slow
def test_a_recurrent_agent_keeps_its_carry_and_needs_is_first():
    agent = dqn.Agent(dqn.DQN(3, dqn.Recurrent(dqn.MLP((8,)), 4)))
    state = agent.init(KEY, BATCH.obs)
    with pytest.raises(ValueError, match="is_first"):
        agent.act(state, KEY, BATCH.obs)
    assert jax.jit(agent.act)(state, KEY, BATCH.obs, np.ones(12, bool))[0].carry.all()
