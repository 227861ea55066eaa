"""User-defined networks and losses, and the training mode."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxreplay import dqn
from tests.dqn.batches import assert_close, assert_equal, make_random_batch, make_random_sequences

KEY, BATCH, SEQUENCES = jax.random.key(0), make_random_batch(0), make_random_sequences(0)


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, obs, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(obs)
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(x))


class LSTMNetwork(nn.Module):
    @nn.nowrap
    def initial_carry(self, batch_size):
        return jnp.ones((batch_size, 4)), jnp.zeros((batch_size, 4))

    @nn.compact
    def __call__(self, obs, carry):
        carry, x = nn.LSTMCell(4)(carry, obs)
        return nn.Dense(3)(x), carry


def make_layers():
    return [nn.BatchNorm(momentum=0.5), nn.Dropout(0.5), nn.Dense(3)]


def make_nnx_layers():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(5, momentum=0.5, rngs=rngs)
    return nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs))


def get_running_mean(state):
    leaves = jax.tree.leaves_with_path(state.params["batch_stats"])
    return next(x for path, x in leaves if "mean" in str(path))


def test_a_bare_module_learns_with_its_variables():
    net = nn.Dense(3)
    params, target_params = (net.init(key, BATCH.obs) for key in jax.random.split(KEY))
    expected = dqn.q_loss(
        net.apply(params, BATCH.obs),
        *(BATCH.action, BATCH.reward, BATCH.discount),
        *(net.apply(variables, BATCH.next_obs) for variables in (target_params, params)),
    )
    assert_close(dqn.loss(net, params, target_params, BATCH)[1], expected)


@pytest.mark.slow_except("linen")
@pytest.mark.parametrize(
    "make_net",
    [
        Normalized,
        lambda: nn.Sequential(make_layers()),
        lambda: dqn.DQN(3, Normalized()),
        make_nnx_layers,
        lambda: dqn.DQN(3, make_nnx_layers()),
    ],
    ids=["linen", "sequential", "encoder", "nnx", "nnx encoder"],
)
def test_batch_statistics_and_dropout_are_active_only_in_training(make_net, tmp_path):
    agent = dqn.Agent(make_net(), epsilon=0.0)
    state, update, other_key = agent.init(KEY, BATCH.obs), jax.jit(agent.update), jax.random.key(1)
    assert not get_running_mean(state).any()
    after, info = update(state, BATCH, KEY)
    assert_close(get_running_mean(after), BATCH.obs.mean(axis=0) / 2)
    assert not np.allclose(update(state, BATCH, other_key)[1].loss, info.loss)
    assert_equal(update(after, BATCH.replace(valid=~BATCH.valid), KEY)[0], after)
    with pytest.raises(ValueError, match="requires a key"):
        jax.eval_shape(agent.update, state, BATCH)

    action = jax.jit(agent.act)(after, other_key, BATCH.obs)[1]
    dqn.save_policy(tmp_path / "policy", agent.policy(after))
    act = dqn.load_policy(tmp_path / "policy", make_net()).act
    assert_equal(jax.jit(jax.vmap(lambda obs: act(obs[None])[0][0]))(BATCH.obs), action)


@pytest.mark.slow
def test_an_explicit_mode_is_preserved_and_sown_collections_are_dropped():
    class Frozen(nn.Module):
        @nn.compact
        def __call__(self, obs):
            self.sow("losses", "size", obs.sum())
            return dqn.DQN(3, nn.Sequential(make_layers()))(obs, train=False).q_values

    agent = dqn.Agent(Frozen())
    assert not get_running_mean(jax.jit(agent.update)(agent.init(KEY, BATCH.obs), BATCH)[0]).any()


@pytest.mark.slow
def test_shards_average_the_statistics_of_their_valid_rows():
    agent = dqn.Agent(Normalized(), axis_name="x")
    shards = jax.tree.map(
        lambda x: x.reshape(4, 3, *x.shape[1:]), BATCH.replace(valid=np.arange(12) >= 3)
    )
    update = jax.vmap(lambda state, batch: agent.update(state, batch, KEY)[0], (None, 0), None, "x")
    state = jax.jit(update)(agent.init(KEY, BATCH.obs), shards)
    assert_close(get_running_mean(state), BATCH.obs[3:].mean(axis=0) / 2)


@pytest.mark.slow
def test_padding_is_excluded_from_a_recurrent_network_s_statistics():
    agent = dqn.Agent(dqn.DQN(3, dqn.Recurrent(Normalized(), 4)))
    obs = np.where(SEQUENCES.mask[..., None], np.full((1, 1, 5), 6, np.float32), 0)
    sequences = SEQUENCES.replace(steps=SEQUENCES.steps.replace(obs=obs))
    state, _ = jax.jit(agent.update)(agent.init(KEY, BATCH.obs), sequences, KEY)
    assert_close(get_running_mean(state), np.full(5, 3))


@pytest.mark.slow
def test_a_recurrent_module_is_unrolled_from_its_carry():
    net, steps = LSTMNetwork(), SEQUENCES.steps
    params = dqn.Agent(net).init(KEY, BATCH.obs).params
    info = jax.jit(lambda: dqn.sequence_loss(net, params, params, SEQUENCES, gamma=0.0)[1])()
    apply = jax.jit(net.apply)
    for row in range(len(steps.obs)):
        carry = net.initial_carry(1)
        for t in np.flatnonzero(SEQUENCES.mask[row]):
            carry = net.initial_carry(1) if SEQUENCES.is_first[row, t] else carry
            values, carry = apply(params, steps.obs[row, t][None], carry)
            error = abs(steps.reward[row, t] - values[0, steps.action[row, t]])
            assert_close(info.priority[row, t], error * SEQUENCES.loss_mask[row, t])


def test_a_user_defined_loss_gets_the_network_and_the_options():
    def compute_squared_loss(net, params, target_params, batch, key, goal):
        errors = (net.apply(params, batch.obs)[:, 0] - goal) ** 2
        return errors.mean(), dqn.LossInfo(errors, errors)

    agent = dqn.Agent(
        nn.Dense(3, kernel_init=nn.initializers.zeros), optax.sgd(0.5), loss=compute_squared_loss
    )
    state, info = agent.update(agent.init(KEY, BATCH.obs), BATCH, goal=2.0)
    assert_close(state.params["params"]["bias"], np.array([2, 0, 0]))
    assert_close(info.grad_norm, 4 * np.linalg.norm([1, *BATCH.obs.mean(axis=0)]))


@pytest.mark.slow
def test_the_logged_means_skip_rows_that_are_not_valid():
    agent, batch = dqn.Agent(nn.Dense(3)), BATCH.replace(valid=np.arange(12) < 5)
    state = agent.init(KEY, BATCH.obs)
    _, info = jax.jit(agent.update)(state, batch)
    values, next_values = (agent.net.apply(state.params, x) for x in (batch.obs, batch.next_obs))
    assert_close(info.mean_value, values[np.arange(5), batch.action[:5]].mean())
    assert_close(info.mean_target, (batch.reward + batch.discount * next_values.max(1))[:5].mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"net": nn.Dense}, "instance, not its class"),
        ({"net": dqn.Network(nn.Dense(3), dqn.Quantile(4))}, r"\[B, A, 4\]"),
        ({"net": nn.Dense(3), "loss": lambda *args: jnp.zeros(())}, "must return"),
    ],
)
def test_a_network_or_loss_that_is_invalid_is_rejected(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        agent = dqn.Agent(**options)
        jax.eval_shape(lambda: agent.update(agent.init(KEY, BATCH.obs), BATCH))
