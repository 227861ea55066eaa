"""Optimizer steps and target updates, in every precision."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from jaxreplay import dqn
from tests.dqn.batches import assert_close, assert_equal, make_random_batch

KEY, BATCH, LINEAR = jax.random.key(0), make_random_batch(0), nn.Dense(3)
MAX_COUNT = 2**31 - 1


def run_updates(agent, count, batch=BATCH, **changes):
    @jax.jit
    def scan_updates():
        state = agent.init(KEY, batch.obs).replace(**changes)
        return jax.lax.scan(lambda x, _: agent.update(x, batch), state, length=count)

    return scan_updates()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision_parameters_converge_with_small_steps(dtype):
    # One state with reward 1 and discount 0.9 has the value 10.
    ones = np.ones(1, np.float32)
    batch = make_random_batch(0, 1, 1, 1).replace(
        obs=ones[None], next_obs=ones[None], reward=ones, discount=0.9 * ones, weight=ones
    )
    net = nn.Dense(1, use_bias=False, dtype=dtype, param_dtype=dtype)
    agent = dqn.Agent(net, optax.adam(2e-3), target_period=1, tau=0.005)
    state, _ = run_updates(agent, 20_000, batch)
    kernel = state.params["params"]["kernel"]
    assert kernel.dtype == dtype
    # The bootstrap's rounding error, up to 5 * eps, is amplified by 1 / (1 - 0.9).
    assert abs(kernel.item() - 10) <= 50 * float(jnp.finfo(dtype).eps)


@pytest.mark.parametrize("init_target", [dqn.init_target, lambda x: x])
def test_soft_updates_of_a_bfloat16_target_accumulate(init_target):
    target, params = init_target(jnp.full(1, 4, jnp.bfloat16)), jnp.full(1, 5, jnp.bfloat16)
    update = jax.jit(dqn.update_target)
    for _ in range(100):
        target = update(target, params, 0.005)
    assert_close(target, 5 - 0.995**100)
    assert dqn.update_target(params, params).dtype == jnp.bfloat16


def test_the_target_network_computes_in_the_online_dtype():
    dtypes = set()

    class Recorder(nn.Module):
        @nn.compact
        def __call__(self, obs):
            output = nn.Dense(3, param_dtype=jnp.bfloat16)(obs.astype(jnp.bfloat16))
            dtypes.add(output.dtype.name)
            return output

    params = jax.eval_shape(Recorder().init, KEY, BATCH.obs)
    jax.eval_shape(lambda x: dqn.loss(Recorder(), x, dqn.init_target(x), BATCH), params)
    assert dtypes == {"bfloat16"}


def test_the_target_period_continues_after_the_counter_saturates():
    agent = dqn.Agent(LINEAR, target_period=5)
    state = agent.init(KEY, BATCH.obs).replace(updates=jnp.int32(MAX_COUNT - 3))
    update = jax.jit(agent.update)
    for count in range(MAX_COUNT - 2, MAX_COUNT + 14):
        state, _ = update(state, BATCH)
        kernels = [x["params"]["kernel"] for x in (state.params, state.target_params)]
        assert np.array_equal(*kernels) == (count % 5 == 0)
        assert state.updates > MAX_COUNT - 5


OPTIMIZERS = {
    "polyak_sgd": optax.polyak_sgd(9.0),
    "reduce_on_plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
    "multi_steps": optax.MultiSteps(optax.polyak_sgd(9.0), 1),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9)),
    "sophia": optax.contrib.sophia(0.1),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True),
}


@pytest.mark.slow_except("polyak_sgd", "reduce_on_plateau")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_receives_its_extra_arguments(name):
    optimizer = OPTIMIZERS[name]
    agent = dqn.Agent(LINEAR, optimizer)
    state = agent.init(KEY, BATCH.obs)

    def compute_loss(params):
        return dqn.loss(LINEAR, {"params": params}, state.target_params, BATCH)[0]

    @jax.jit
    def compute_expected(params):
        value, grad = jax.value_and_grad(compute_loss)(params)
        extra_args = {
            "sophia": {"obj_fn": compute_loss},
            "sam": {"grad_fn": lambda x, _: jax.grad(compute_loss)(x)},
        }.get(name, {"value": value, "grad": grad, "value_fn": compute_loss})
        updates, _ = optimizer.update(grad, optimizer.init(params), params, **extra_args)
        return optax.apply_updates(params, updates)

    actual = jax.jit(agent.update)(state, BATCH)[0].params["params"]
    assert_close(actual, compute_expected(state.params["params"]))
    assert not np.allclose(actual["kernel"], state.params["params"]["kernel"])


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["shard_map", "vmap"])
def test_an_optimizer_sees_the_loss_of_all_shards(mapping):
    def take_lookahead_step(grads, state, params, *, value, value_fn, **_):
        shifted = jax.tree.map(jnp.subtract, params, grads)
        next_value, next_grads = jax.value_and_grad(value_fn)(shifted)
        return optax.tree.scale(-value * next_value * value_fn(params), next_grads), state

    optimizer = optax.GradientTransformationExtraArgs(lambda _: (), take_lookahead_step)
    single, sharded = (dqn.Agent(LINEAR, optimizer, axis_name=name) for name in (None, "x"))
    state = jax.device_get(single.init(KEY, BATCH.obs))

    def update(state, batch):
        return sharded.update(state, batch)[0].params

    if mapping == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "x")
        update = jax.shard_map(update, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
        batch = BATCH
    else:
        update = jax.vmap(update, (None, 0), None, axis_name="x")
        batch = jax.tree.map(lambda x: x.reshape(4, 3, *x.shape[1:]), BATCH)
    assert_close(jax.jit(update)(state, batch), jax.jit(single.update)(state, BATCH)[0].params)


def test_a_policy_has_the_averaged_parameters_of_a_schedule_free_optimizer():
    optimizers = {"kernel": optax.contrib.schedule_free_sgd(0.5), "bias": optax.sgd(0.1)}
    agent = dqn.Agent(LINEAR, optax.partition(optimizers, {name: name for name in optimizers}))
    state, _ = run_updates(agent, 5)
    trained, exported = state.params["params"], agent.policy(state).params["params"]
    z = state.opt_state.inner_states["kernel"].inner_state.z["kernel"]
    assert_close(0.9 * exported["kernel"] + 0.1 * z, trained["kernel"])
    assert not np.allclose(exported["kernel"], trained["kernel"])
    assert_equal(exported["bias"], trained["bias"])


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lookahead(optax.sgd(0.1), 5, 0.5), "optax.lookahead"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "per-example gradients"),
        (optax.flatten(optax.contrib.schedule_free_sgd()), "optax.flatten"),
    ],
)
def test_an_unsupported_optimizer_is_rejected_by_init(optimizer, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(dqn.Agent(LINEAR, optimizer).init, KEY, BATCH.obs)
