import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxreplay import dqn
from tests.dqn.batches import assert_close, make_random_batch

KEY, BATCH = jax.random.key(0), make_random_batch(0)
WEIGHTS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def make_linear():
    return nnx.Linear(5, 4, kernel_init=lambda *_: jnp.asarray(WEIGHTS), rngs=nnx.Rngs(0))


def get_encoder_shapes(net):
    variables = jax.eval_shape(net.init, KEY, BATCH.obs)
    return [x.shape for x in jax.tree.leaves(variables["params"].get("encoder"))]


def test_an_nnx_encoder_is_trained_like_its_linen_equivalent():
    def train_encoder(encoder):
        agent = dqn.Agent(dqn.DQN(3, encoder), optax.sgd(0.1))
        step = jax.jit(lambda: agent.update(agent.init(KEY, BATCH.obs), BATCH)[0])
        return step().params["params"]["encoder"]

    encoder = make_linear()
    actual = train_encoder(encoder)
    assert_close(actual, train_encoder(nn.Dense(4, kernel_init=lambda *_: jnp.asarray(WEIGHTS))))
    assert not np.allclose(actual["kernel"], WEIGHTS)
    np.testing.assert_array_equal(encoder.kernel[...], WEIGHTS)


def test_an_nnx_module_is_found_inside_other_encoders():
    assert (5, 4) in get_encoder_shapes(dqn.DQN(3, nn.Sequential([make_linear(), nn.relu])))
    assert (5, 4) in get_encoder_shapes(dqn.DQN(3, dqn.Recurrent(make_linear(), 2)))
    assert (5, 4) in get_encoder_shapes(dqn.DQN(3, nnx.bridge.to_linen(nnx.Linear, 5, 4)))


def test_a_policy_file_holds_an_nnx_encoder_s_weights_and_statistics(tmp_path):
    def make_network(mean):
        norm = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))
        norm.mean[...] += mean
        return dqn.DQN(3, nnx.Sequential(make_linear(), norm))

    net = make_network(mean=2.0)
    params = jax.jit(net.init)(KEY, BATCH.obs)
    dqn.save_policy(tmp_path / "policy", dqn.Policy(net, params))
    loaded = dqn.load_policy(tmp_path / "policy", make_network(mean=0.0))
    features = loaded.net.bind(loaded.params).encoder(BATCH.obs)
    assert_close(features, BATCH.obs @ WEIGHTS - 2, 1e-4)


@pytest.mark.slow
def test_an_nnx_encoder_that_was_put_in_eval_mode_stays_frozen():
    encoder = nnx.Sequential(nnx.BatchNorm(5, rngs=nnx.Rngs(0)), nnx.Dropout(0.5))
    encoder.eval()
    agent = dqn.Agent(dqn.DQN(3, encoder))
    before = agent.init(KEY, BATCH.obs)
    after, _ = jax.jit(agent.update)(before, BATCH)
    assert_close(after.params["batch_stats"], before.params["batch_stats"])


def test_an_nnx_encoder_that_changes_its_state_while_it_acts_is_rejected():
    class Counting(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, obs):
            self.calls[...] += 1
            return obs

    with pytest.raises(ValueError, match="changes its calls even after"):
        get_encoder_shapes(dqn.DQN(3, Counting()))


class Layer:
    def __call__(self, obs):
        return obs @ WEIGHTS


DENSE = {"params": {"kernel": WEIGHTS, "bias": np.zeros(4, np.float32)}}


@pytest.mark.parametrize(
    "encoder",
    [
        Layer(),
        jax.jit(Layer()),
        functools.partial(nn.Dense(4).apply, DENSE),
        dqn.Recurrent(Layer()),
    ],
    ids=["object", "jitted", "applied", "torso"],
)
def test_a_callable_that_captures_parameters_is_rejected(encoder):
    with pytest.raises(TypeError, match=r"shape \(5, 4\), which would never be trained"):
        get_encoder_shapes(dqn.DQN(3, encoder))


def test_a_function_without_parameters_is_an_encoder():
    assert (
        get_encoder_shapes(dqn.DQN(3, lambda obs: jnp.tanh(obs[:, np.array([0, 2])] / 2.5))) == []
    )


def test_a_bound_linen_module_is_trained():
    assert (5, 4) in get_encoder_shapes(dqn.DQN(3, nn.Dense(4).bind(DENSE)))
