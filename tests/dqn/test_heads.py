"""Each head and target type, against rlax or against analytic values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from jaxreplay import dqn
from tests.dqn.batches import (
    assert_close,
    assert_equal,
    init_online_and_target,
    make_linear_network,
    make_one_step_batch,
    make_random_batch,
    make_random_sequences,
)

KEY, BATCH = jax.random.key(0), make_random_batch(0)
HEADS = {
    "scalar": dqn.Scalar(),
    "c51": dqn.Categorical(7, -3.0, 3.0),
    "quantile": dqn.Quantile(5),
    "hl-gauss": dqn.HLGauss(7, -3.0, 3.0),
    "rescaled": dqn.Rescaled(dqn.Quantile(3)),
}


def assert_loss_matches(net, compute_reference):
    """Compares losses and gradients with `compute_reference(online, target, selector)`'s."""

    def compute_expected(params, target_params):
        online, target = net.apply(params, BATCH.obs), net.apply(target_params, BATCH.next_obs)
        losses = compute_reference(online, target, net.apply(params, BATCH.next_obs))
        return jnp.mean(BATCH.weight * losses), losses

    def compute_actual(params, target_params):
        value, info = dqn.loss(net, params, target_params, BATCH)
        return value, info.loss

    params = init_online_and_target(net, BATCH.obs)
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(jax.grad(compute_expected, has_aux=True))(*params)
    assert_close(jax.jit(jax.grad(compute_actual, has_aux=True))(*params), expected, 2e-4)


@pytest.mark.slow_except("1.0")
@pytest.mark.parametrize("kappa", [0.0, 1.0])
def test_the_quantile_loss_agrees_with_rlax(kappa):
    rlax = pytest.importorskip("rlax")
    levels = (jnp.arange(5) + 0.5) / 5

    def compute_row_loss(online, action, reward, discount, selector, target):
        step = (action, reward, discount)
        return rlax.quantile_q_learning(online, levels, *step, selector, target, kappa)

    def compute_reference(*outputs):
        online, target, selector = (out.outputs.swapaxes(1, 2) for out in outputs)
        return jax.vmap(compute_row_loss)(
            online, BATCH.action, BATCH.reward, BATCH.discount, selector, target
        )

    assert_loss_matches(dqn.DQN(3, dqn.MLP((8,)), head=dqn.Quantile(5, kappa)), compute_reference)


def test_kappa_can_be_swept():
    def compute_results(kappa):
        return dqn.Quantile(2, kappa).loss(
            jnp.array([[2.0, 0.75]]), jnp.ones((1, 1)), jnp.ones((1, 1))
        )

    # The errors are -1 at level 1/4 and 0.25 at level 3/4, so both have the weight 3/4.
    distances = np.array([1 + 0.25, (1 - 0.25) + 0.25**2, (1 + 0.25**2) / 4])
    loss, priority = jax.jit(jax.vmap(compute_results))(jnp.array([0.0, 0.5, 2.0]))
    assert_close((loss[:, 0], priority[:, 0]), (0.75 * distances, 0.75 * distances / 2))


@pytest.mark.slow
def test_the_quantile_loss_has_second_derivatives_and_one_for_kappa():
    def compute_loss(output, kappa):
        return dqn.Quantile(1, kappa).loss(output[None, None], *jnp.ones((2, 1, 1)))[0][0]

    # At the level 1/2, the loss is `error**2 / (4 * kappa)` within kappa, and linear beyond it.
    outputs, kappas = jnp.array([0.5, -9.0]), jnp.full(2, 2.0)
    assert_close(jax.vmap(jax.grad(jax.grad(compute_loss)))(outputs, kappas), np.array([1 / 4, 0]))
    assert_close(jax.vmap(jax.grad(compute_loss, 1))(outputs, kappas), np.array([-1 / 64, -1 / 4]))


def test_rescaled_targets_agree_with_rlax():
    rlax = pytest.importorskip("rlax")

    def compute_row_loss(online, action, reward, discount, target, selector):
        step = (action[None], target[None], selector.argmax()[None], reward[None], discount[None])
        return rlax.transformed_n_step_q_learning(
            online[None], *step, n=1, tx_pair=rlax.SIGNED_HYPERBOLIC_PAIR
        )[0]

    def compute_reference(*outputs):
        online, target, selector = (out.outputs[..., 0] for out in outputs)
        step = (BATCH.action, BATCH.reward, BATCH.discount)
        return rlax.huber_loss(jax.vmap(compute_row_loss)(online, *step, target, selector))

    assert_loss_matches(dqn.DQN(3, dqn.MLP((8,)), head=dqn.Rescaled()), compute_reference)


def test_rescaled_values_are_true_returns_to_float_precision():
    returns = np.array([-1e6, -3.0, -1e-4, 0.0, 1e-6, 0.5, 1e4])
    scaled = np.sign(returns) * (np.sqrt(np.abs(returns) + 1) - 1) + 1e-3 * returns
    out = dqn.Rescaled().read(jnp.float32(scaled)[None, :, None])
    np.testing.assert_allclose(out.q_values[0], returns, rtol=2e-6)


def test_a_rescaled_value_of_zero_has_a_gradient():
    # The scale's slope at 0 is 1/2 + epsilon. A last layer that starts at zero outputs this value.
    slope = jax.grad(lambda x: dqn.Rescaled(epsilon=0.125).read(x).q_values.sum())
    assert_close(slope(jnp.zeros((1, 1, 1))).item(), 1 / 0.625)


def test_a_rescaled_categorical_head_projects_on_the_new_scale():
    # The atoms 0, 1 and 2 represent the returns 0, 3 and 8.
    head = dqn.Rescaled(dqn.Categorical(3, 0.0, 2.0), epsilon=0.0)
    net, params = make_linear_network(np.log([[[0.2, 0.3, 0.5]], [[0.25, 1e-9, 0.75]]]), head=head)
    # 1.25 + 0.5 * 0 is 0.5 on the new scale, and 1.25 + 0.5 * 8 is 1.5.
    _, info = jax.jit(lambda: dqn.loss(net, params, params, make_one_step_batch(0, 1.25, 0.5)))()
    assert_close(info.loss[0], -np.log([0.2, 0.3, 0.5]) @ [0.125, 0.5, 0.375])
    assert_close((info.mean_value, info.mean_target), (0.3 * 3 + 0.5 * 8, 1.25 + 0.5 * 6))


@pytest.mark.slow_except("0.3-1.05")
@pytest.mark.parametrize(("reward", "target"), [(0.3, 0.3 + 0.5 * 1.5), (9.0, 2.0)])
def test_hl_gauss_learns_a_gaussian_around_the_mean_target(reward, target):
    logits = np.array([0.2, -0.4, 0.9])
    next_values = np.log([[0.8, 0.1, 0.1], [0.1, 0.3, 0.6]])  # The means are 0.3 and 1.5.
    net, params = make_linear_network(
        [[[5, 0, 0], logits], next_values], head=dqn.HLGauss(3, 0.0, 2.0)
    )
    histogram = np.diff(norm.cdf([-0.5, 0.5, 1.5, 2.5], target, 0.75))
    histogram /= histogram.sum()
    batch = make_one_step_batch(1, reward, 0.5)
    grads, info = jax.jit(jax.grad(lambda p: dqn.loss(net, p, params, batch), has_aux=True))(params)
    assert_close(info.loss[0], -histogram @ np.log(softmax(logits)))
    assert_close(grads["params"]["actions"]["bias"], np.r_[0, 0, 0, softmax(logits) - histogram])


@pytest.mark.parametrize(("action", "is_clipped"), [(0, False), (2, True)])
def test_a_munchausen_target_has_the_log_policy_and_the_soft_value(action, is_clipped):
    values, next_values = np.array([1.0, 1.5, -4.0]), np.array([0.2, 0.7, 0.4])
    net, target_params = make_linear_network([values, next_values], double_q=False)
    _, params = make_linear_network([[0.5, 9, 0.5], [9, 9, 9]])
    log_policy = values[action] - 0.5 * logsumexp(values / 0.5)
    assert (log_policy < -1) == is_clipped
    target = 0.25 + 0.9 * max(log_policy, -1) + 0.8 * 0.5 * logsumexp(next_values / 0.5)

    def compute_loss(params):
        batch, munchausen = make_one_step_batch(action, 0.25, 0.8), dqn.Munchausen(0.5)
        return dqn.loss(net, params, target_params, batch, munchausen=munchausen)

    grads, info = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
    assert_close((info.mean_target, info.mean_value), (target, 0.5))
    assert_close(grads["params"]["actions"]["bias"], np.eye(3)[action] * (0.5 - target))


@pytest.mark.slow
def test_munchausen_mixes_the_distributions_of_the_legal_actions():
    # The legal actions have equal means, so the policy is uniform over them.
    next_values = np.log([[0.5, 1e-9, 0.5], [1e-9, 1, 1e-9], [1e-9, 1e-9, 1]])
    net, params = make_linear_network(
        [np.log([[0.2, 0.3, 0.5]] * 3), next_values],
        head=dqn.Categorical(3, 0.0, 2.0),
        legal_actions=lambda obs: np.tile([True, True, False], (len(obs), 1)),
    )
    batch = make_one_step_batch(0, -0.1 * math.log(2), 1.0)  # The reward cancels the entropy.
    _, info = dqn.loss(net, params, params, batch, munchausen=dqn.Munchausen(0.1, scale=0.0))
    assert_close(info.loss[0], -np.log([0.2, 0.3, 0.5]) @ [0.25, 0.5, 0.25], 1e-4)


def test_branches_learn_the_mean_of_their_bootstraps():
    net, params = make_linear_network([[1, 2, 3, 4, 5], [-6, -4, 8, 20, 0]], num_actions=(2, 3))
    batch = make_one_step_batch([1, 2], 0.5, 0.5)
    assert net.apply(params, batch.obs).q_values.tolist() == [[[1, 2, -np.inf], [3, 4, 5]]]
    grads, info = jax.jit(jax.grad(lambda p: dqn.loss(net, p, params, batch), has_aux=True))(params)
    # The target is 0.5 + 0.5 * (-4 + 20) / 2 = 4.5, so the errors are 2.5 and -0.5.
    assert (info.mean_target, info.priority[0], info.loss[0]) == (4.5, 1.5, (2 + 0.125) / 2)
    assert grads["params"]["actions"]["bias"].tolist() == [0, -0.5, 0, 0, 0.25]


@pytest.mark.slow
def test_each_branch_centres_its_advantages_and_explores_its_legal_actions():
    obs = {"action_mask": np.tile(np.int8([1, 1, 1, 0, 1]), (200, 1))}
    agent = dqn.Agent(dqn.DQN((2, 3), dqn.MLP((4,)), legal_actions="action_mask"), epsilon=1.0)
    state = agent.init(KEY, obs)
    chosen = jax.jit(agent.act)(state, KEY, obs)[1]
    assert set(map(tuple, chosen.tolist())) == {(0, 0), (0, 2), (1, 0), (1, 2)}
    outputs = jax.jit(agent.net.apply)(state.params, obs).outputs[0, ..., 0]
    assert_close(outputs[0, :2].mean(), outputs[1].mean())


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_every_head_combines_with_every_option(name):
    net = dqn.DQN(
        (3, 2),
        dqn.Recurrent(dqn.MLP((4,), layer_norm=True), 4),
        noisy=True,
        legal_actions=lambda obs: obs > -0.5,
        head=HEADS[name],
    )
    sequences = make_random_sequences(0, action_count=2)
    steps = sequences.steps.replace(action=np.stack([sequences.steps.action] * 2, axis=-1))
    assert (
        (steps.next_obs[sequences.loss_mask][:, 3:] <= -0.5).all(axis=1).any()
    )  # No legal action.

    @jax.jit
    def compute_results(key):
        params = [net.init(subkey, steps.obs[:, 0]) for subkey in jax.random.split(key)]
        batch, options = sequences.replace(steps=steps), {"munchausen": dqn.Munchausen()}
        return jax.grad(
            lambda both: dqn.sequence_loss(net, *both, batch, key, n_step=2, **options),
            has_aux=True,
        )(params)

    with jax.numpy_dtype_promotion("strict"):
        (online, target), info = compute_results(KEY)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((online, info)))
    assert all(x.any() for x in jax.tree.leaves(online))
    assert not any(x.any() for x in jax.tree.leaves(target))


@pytest.mark.slow_except("scalar-munchausen", "c51-greedy", "c51-munchausen", "quantile-munchausen")
@pytest.mark.parametrize("munchausen", [None, dqn.Munchausen()], ids=["greedy", "munchausen"])
@pytest.mark.parametrize("name", HEADS)
def test_a_nan_next_obs_is_ignored_if_terminal_and_propagates_otherwise(name, munchausen):
    kernel = np.random.default_rng(0).normal(size=(5, 3, HEADS[name].size))
    net, params = make_linear_network(kernel, head=HEADS[name])

    @jax.jit
    def compute_gradient(next_obs):
        batch = BATCH.replace(next_obs=next_obs)
        differentiate = jax.grad(dqn.loss, argnums=1, has_aux=True)
        return differentiate(net, params, params, batch, munchausen=munchausen)

    is_terminal = BATCH.discount == 0
    assert 0 < is_terminal.sum() < len(is_terminal)
    for value in (np.nan, np.inf):
        actual = compute_gradient(np.where(is_terminal[:, None], value, BATCH.next_obs))
        assert_equal(actual, compute_gradient(BATCH.next_obs))
    _, info = compute_gradient(np.full_like(BATCH.next_obs, np.nan))
    assert_equal((np.isnan(info.loss), np.isnan(info.priority)), (~is_terminal, ~is_terminal))


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: dqn.DQN(2, head=dqn.Quantile), "must be a Head"),
        (lambda: dqn.Rescaled(dqn.Quantile), "must be a Head"),
        (lambda: dqn.Network(dqn.MLP(), dqn.Quantile), "must be a Head"),
        (lambda: dqn.DQN(2, head=dqn.Quantile(), num_atoms=5), "either head or num_atoms"),
        (lambda: dqn.DQN([[2, 2]]), "flat list"),
        (lambda: dqn.HLGauss(5, 0.0, 1.0, sigma=0), "sigma must be"),
        (lambda: dqn.Quantile(0), "size must be"),
    ],
)
def test_an_invalid_head_is_rejected(construct, message):
    with pytest.raises((TypeError, ValueError), match=message):
        construct()
