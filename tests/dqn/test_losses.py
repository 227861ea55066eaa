import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import dqn
from tests.dqn.batches import (
    Identity,
    assert_close,
    init_online_and_target,
    make_random_batch,
    make_random_sequences,
)

KEY = jax.random.key(0)
C51 = {"num_atoms": 11, "v_min": -4.0, "v_max": 4.0}


def compute_rlax_loss(net, params, target_params, batch):
    import rlax

    online, target = net.apply(params, batch.obs), net.apply(target_params, batch.next_obs)
    selector = (net.apply(params, batch.next_obs) if net.double_q else target).q_values
    step = (batch.action, batch.reward, batch.discount)
    if net.num_atoms == 1:
        error = jax.vmap(rlax.double_q_learning)(online.q_values, *step, target.q_values, selector)
        losses, priority = rlax.huber_loss(error), jnp.abs(error)
    else:
        losses = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))(
            online.atoms, online.logits, *step, online.atoms, target.logits, selector
        )
        projected = jax.vmap(rlax.categorical_l2_project, (0, 0, None))(
            batch.reward[:, None] + batch.discount[:, None] * online.atoms[None],
            target.probs[jnp.arange(len(selector)), selector.argmax(-1)],
            online.atoms,
        )
        priority = losses - jax.scipy.special.entr(projected).sum(-1)
    return jnp.mean(batch.weight * losses), (losses, priority)


@pytest.mark.slow_except("scalar-True-True")
@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize("head", [{}, C51], ids=["scalar", "c51"])
def test_losses_priorities_and_gradients_agree_with_rlax(dueling, double_q, head):
    pytest.importorskip("rlax")
    net = dqn.DQN(3, dqn.MLP((8,)), dueling, double_q, **head)
    batch = make_random_batch(0)

    def compute_results(loss):
        fn = jax.jit(jax.value_and_grad(loss, argnums=1, has_aux=True), static_argnums=0)
        return fn(net, *init_online_and_target(net, batch.obs), batch)

    with jax.numpy_rank_promotion("allow"):
        expected = compute_results(compute_rlax_loss)
    (value, info), grads = compute_results(dqn.loss)
    assert_close(((value, (info.loss, info.priority)), grads), expected)


@pytest.mark.parametrize(
    ("double_q", "legal", "expected"),
    [
        (True, [1, 1], 1.5),
        (False, [1, 1], 5),
        (True, [1, 0], 5),
        (False, [0, 1], 1.5),
        (True, [0, 0], 0),
        (False, [0, 0], 0),
    ],
)
def test_the_bootstrap_uses_the_best_legal_action(double_q, legal, expected):
    def make_params(next_values):  # The first feature marks `next_obs`; every other value is 0.
        kernel = jnp.zeros((3, 2)).at[0].set(jnp.array(next_values))
        return {"params": {"actions": {"kernel": kernel, "bias": jnp.zeros(2)}}}

    net = dqn.DQN(2, Identity(), False, double_q, legal_actions=lambda obs: obs[:, 1:])
    batch = make_random_batch(0, row_count=1, action_count=2).replace(
        obs=np.array([[0, 1, 1]]),
        next_obs=np.array([[1, *legal]]),
        reward=np.zeros(1),
        discount=np.full(1, 0.5),
    )
    _, info = dqn.loss(net, make_params([1.0, 2.0]), make_params([10.0, 3.0]), batch)
    assert info.priority.tolist() == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("head", [{}, C51], ids=["scalar", "c51"])
def test_gradients_stay_finite_with_no_legal_action_and_never_reach_the_target(head):
    net = dqn.DQN(3, dqn.MLP((8,)), legal_actions=lambda obs: obs[:, :3] > 0.5, **head)
    batch = make_random_batch(1, row_count=32)
    assert (batch.next_obs[:, :3] <= 0.5).all(axis=1).any()
    fn = jax.value_and_grad(lambda both: dqn.loss(net, *both, batch), has_aux=True)
    values, (online, target) = jax.jit(fn)(init_online_and_target(net, batch.obs))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((values, online)))
    assert all(x.any() for x in jax.tree.leaves(online))
    assert not any(x.any() for x in jax.tree.leaves(target))


@pytest.mark.slow
def test_c51_treats_no_legal_action_as_terminal():
    logits = jax.random.normal(jax.random.key(0), (1, 2, 5))
    step = (jnp.arange(5.0), logits, jnp.array([1]), jnp.array([2.0]), jnp.array([0.9]), logits)
    info = dqn.categorical_loss(*step, jnp.full((1, 2), -jnp.inf))
    np.testing.assert_allclose(info.loss, -jax.nn.log_softmax(logits[0, 1])[2], rtol=1e-6)


@pytest.mark.slow
def test_an_action_out_of_range_gives_nan_not_another_action_s_loss():
    values, ones = jnp.ones((3, 2)), jnp.ones(3)
    info = dqn.q_loss(values, jnp.array([-1, 1, 2]), ones, ones, values, values)
    assert np.isnan(info.loss).tolist() == [True, False, True]


def test_a_nan_among_the_selector_values_propagates_to_the_loss():
    values, ones = np.ones((2, 2), np.float32), np.ones(2, np.float32)
    selector = np.float32([[1, np.nan], [1, 2]])
    info = jax.jit(dqn.q_loss)(values, np.zeros(2, int), ones, ones, values, selector)
    assert np.isnan(info.loss).tolist() == [True, False]


@pytest.mark.slow
def test_a_noisy_loss_needs_a_key_and_depends_on_it():
    net, batch = dqn.DQN(3, dqn.MLP((8,)), noisy=True), make_random_batch(0)
    params = init_online_and_target(net, batch.obs)
    with pytest.raises(ValueError, match="requires a key"):
        dqn.loss(net, *params, batch)
    loss = jax.jit(lambda seed: dqn.loss(net, *params, batch, jax.random.key(seed))[0])
    assert loss(0) == loss(0) != loss(1)


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [False, True])
def test_double_q_chooses_the_next_action_with_independent_noise(recurrent):
    # The online values are the noise on two biases, and the target values are 0 and 100. So the
    # priority of a terminal step shows the first online value, and that of another the choice.
    encoder = dqn.Recurrent(Identity(), 1) if recurrent else Identity()
    net = dqn.DQN(2, encoder, dueling=False, noisy=True)
    zeros = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(net.init, KEY, np.zeros((1, 5)))
    )
    online, target = (jax.tree.map(np.copy, zeros) for _ in range(2))
    online["params"]["actions"]["bias_sigma"][0] = 1
    target["params"]["actions"]["bias"][1] = 100
    step = {"action": np.zeros(2, int), "reward": np.full(2, 10.0)}
    if recurrent:
        step = {name: x[:, None] for name, x in step.items()}
        batch = make_random_sequences(0, row_count=2, length=1, burn_in=0)
        steps = batch.steps.replace(terminated=np.array([[True], [False]]), **step)
        batch, loss = batch.replace(steps=steps), dqn.sequence_loss
    else:
        batch, loss = (
            make_random_batch(0, row_count=2).replace(discount=np.arange(2.0), **step),
            dqn.loss,
        )
    priority = jax.jit(jax.vmap(lambda key: loss(net, online, target, batch, key)[1].priority))
    terminal, other = np.reshape(priority(jax.random.split(KEY, 400)), (400, 2)).T
    first_looks_best, first_is_chosen = terminal < 10, other < 50
    assert 0.4 < first_is_chosen.mean() < 0.6
    assert 0.4 < (first_looks_best == first_is_chosen).mean() < 0.6  # With shared noise it is 1.


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reward": np.zeros((12, 2))}, ValueError, "vector reward"),
        ({"action": np.zeros((12, 1), int)}, ValueError, "action has shape"),
        ({"action": np.zeros(12)}, TypeError, "integers"),
        ({"weight": np.ones((3, 4))}, ValueError, "one batch"),
    ],
)
def test_an_invalid_batch_is_rejected(change, error, message):
    net, batch = dqn.DQN(3, dqn.MLP((8,))), make_random_batch(0)
    with pytest.raises(error, match=message):
        dqn.loss(net, *init_online_and_target(net, batch.obs), batch.replace(**change))


def test_a_recurrent_network_error_names_sequence_loss():
    with pytest.raises(ValueError, match="sequence_loss"):
        dqn.loss(dqn.DQN(3, dqn.Recurrent()), {}, {}, make_random_batch(0))
