"""The public functions under JAX's modes, and with arrays that the caller mutates afterwards."""

import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

from jaxreplay import dqn
from tests.dqn.batches import assert_close, make_random_batch, make_random_sequences
from tests.small import set_x64_mode

KEY, BATCH, SEQUENCES = jax.random.key(0), make_random_batch(0), make_random_sequences(0)
C51 = {"num_atoms": 5, "v_min": -2.0, "v_max": 2.0}
RAINBOW = dqn.DQN(3, dqn.MLP((4,)), noisy=True, legal_actions=lambda obs: obs[:, :3] > 0, **C51)
RECURRENT = dqn.DQN(3, dqn.Recurrent(dqn.MLP((4,)), 2))


def run_cycle(net, batch, **options):
    epsilon, beta = [(jnp.int32(0), 1), (9, np.float32(0))], optax.linear_schedule(0.4, 1.0, 9)
    agent = dqn.Agent(net, epsilon=epsilon, beta=beta, tau=jnp.float16(0.5))
    obs = jax.tree.map(lambda x: x[:, 0], batch.steps.obs) if net.recurrent else batch.obs
    state, action = agent.act(agent.init(KEY, obs), KEY, obs, jnp.ones(len(obs), bool))
    state, info = agent.update(state, batch, KEY, **options)
    return action, info, agent.beta_at(state), agent.policy(state).act(obs, state.carry)


def make_batch_with_obs(shape, dtype):
    return BATCH.replace(obs=np.zeros((12, *shape), dtype), next_obs=np.zeros((12, *shape), dtype))


CYCLES = {
    "rainbow": lambda: run_cycle(RAINBOW, BATCH),
    "recurrent": lambda: run_cycle(RECURRENT, SEQUENCES, n_step=2),
}
NARROW = {"action": BATCH.action.astype(np.uint8), "reward": BATCH.reward.astype(jnp.bfloat16)}
OTHER_DTYPES = {
    "narrow": lambda: run_cycle(
        dqn.DQN(3, nn.Dense(4, dtype=jnp.bfloat16)), BATCH.replace(**NARROW)
    ),
    "classes": lambda: run_cycle(
        dqn.DQN(3, dqn.MLP((4,), categories=(3,))), make_batch_with_obs((), np.uint8)
    ),
    "minatar": lambda: run_cycle(
        dqn.DQN(3, dqn.MinAtarCNN(2, 2)), make_batch_with_obs((3, 3, 1), bool)
    ),
    "nature": lambda: run_cycle(
        dqn.DQN(3, dqn.NatureCNN(2)), make_batch_with_obs((1, 36, 36), np.uint8)
    ),
}


@pytest.mark.slow_except("rainbow-False", "recurrent-True")
@pytest.mark.parametrize(
    ("name", "x64"),
    [*((name, False) for name in CYCLES | OTHER_DTYPES), *((n, True) for n in CYCLES)],
)
def test_a_cycle_needs_no_implicit_promotion(name, x64):
    with set_x64_mode(x64), jax.numpy_dtype_promotion("strict"):
        _, info, *_ = jax.eval_shape(lambda: (CYCLES | OTHER_DTYPES)[name]())
    assert info.loss.dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", CYCLES)
def test_a_cycle_passes_index_checks_and_exports_for_two_platforms(name):
    error, checked = jax.jit(checkify.checkify(CYCLES[name], checkify.index_checks))()
    error.throw()
    priority = jax.jit(lambda: CYCLES[name]()[1].priority)
    exported = jax.export.export(priority, platforms=("cpu", "cuda"))()
    assert_close(exported.call(), checked[1].priority)


def test_the_gradient_for_gamma_is_finite_at_zero():
    def compute_loss(gamma):
        params = RECURRENT.init(KEY, BATCH.obs)
        return dqn.sequence_loss(RECURRENT, params, params, SEQUENCES, n_step=3, gamma=gamma)[0]

    assert jax.jit(jax.grad(compute_loss))(0.0) == 0  # It only reaches the target, which gets none.


def make_zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def make_zero_outputs(fn, *args):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(fn, *args))


def make_apply_call(module, obs):
    return module.apply, make_zero_outputs(module.init, KEY, obs), obs


def make_params(net):
    return make_zero_outputs(net.init, KEY, BATCH.obs)


def make_state(net):
    return make_zero_outputs(dqn.Agent(net).init, KEY, BATCH.obs)


NET = dqn.DQN(3, dqn.MLP((4,)))
STEP, TABLE, LOGITS = (
    (BATCH.action, BATCH.reward, BATCH.discount),
    make_zeros(12, 3),
    make_zeros(12, 3, 2),
)
ATOMS, CARRY, POINTS = np.float32([0, 1]), make_zeros(12, 2), np.float32([[0, 1], [9, 0]])
CALLS = {
    "dueling": lambda: (dqn.dueling, make_zeros(12, 1), TABLE),
    "project": lambda: (dqn.project, ATOMS, CARRY, BATCH.reward, BATCH.discount),
    "q_loss": lambda: (dqn.q_loss, TABLE, *STEP, TABLE, TABLE),
    "categorical_loss": lambda: (dqn.categorical_loss, ATOMS, LOGITS, *STEP, LOGITS, TABLE),
    "epsilon_greedy": lambda: (dqn.epsilon_greedy, KEY, TABLE, make_zeros(12)),
    "init_target": lambda: (dqn.init_target, TABLE),
    "update_target": lambda: (dqn.update_target, TABLE, TABLE),
    "loss": lambda: (dqn.loss, NET, make_params(NET), make_params(NET), BATCH),
    "sequence_loss": lambda: (
        dqn.sequence_loss,
        RECURRENT,
        *[make_params(RECURRENT)] * 2,
        SEQUENCES,
    ),
    "schedule": lambda: (dqn.as_schedule(POINTS), make_zeros(12)),
    "DQN": lambda: make_apply_call(dqn.DQN(3, nn.Dense(2)), BATCH.obs),
    "MLP": lambda: make_apply_call(dqn.MLP((4,)), BATCH.obs),
    "MinAtarCNN": lambda: make_apply_call(dqn.MinAtarCNN(2, 2), make_zeros(1, 3, 3, 1)),
    "NatureCNN": lambda: make_apply_call(
        dqn.NatureCNN(2), make_zeros(1, 1, 36, 36, dtype=np.uint8)
    ),
    "bind": lambda: (lambda x, obs: NET.bind(x)(obs), make_params(NET), BATCH.obs),
    "Recurrent": lambda: (RECURRENT.apply, make_params(RECURRENT), BATCH.obs, CARRY, BATCH.valid),
    "Policy.act": lambda: (lambda x, obs: dqn.Policy(NET, x).act(obs), make_params(NET), BATCH.obs),
    "Agent.init": lambda: (dqn.Agent(NET).init, KEY, BATCH.obs),
    "Agent.act": lambda: (dqn.Agent(NET).act, make_state(NET), KEY, BATCH.obs),
    "Agent.update": lambda: (dqn.Agent(NET).update, make_state(NET), BATCH),
}


@pytest.mark.parametrize("name", CALLS)
def test_jax_never_aliases_the_caller_s_arrays(name):
    # An eager call races with the mutation. A jaxpr retains its constants, which is deterministic.
    fn, *args = CALLS[name]()
    constants = [np.asarray(x) for x in jax.make_jaxpr(lambda: fn(*args))().consts if x.ndim]
    inputs = [x for x in jax.tree.leaves(args) if isinstance(x, np.ndarray)]
    assert constants and not any(np.shares_memory(x, y) for x in constants for y in inputs)


def test_hyperparameters_are_copied_at_construction():
    number, points, scale = np.array(0.5), POINTS.copy(), np.array([1.0, 2.0])
    agent = dqn.Agent(NET, epsilon=points, beta=number, tau=number)
    constant, encoder = dqn.as_schedule(number), dqn.MLP((), scale)
    number[...], points[:], scale[:] = 0, 0, 9
    start = make_state(NET)
    assert (agent.epsilon_at(start), agent.beta_at(start), agent.tau) == (1, 0.5, 0.5)
    assert constant(0) == 0.5
    assert encoder.apply({}, np.ones((1, 2))).tolist() == [[1, 0.5]]
