import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import dqn
from tests.dqn.batches import assert_close, init_online_and_target, make_random_sequences

ENCODER = dqn.Recurrent(dqn.MLP((8,)), features=4)


def compute_reference_losses(net, params, target_params, sequences, stored, n_step, gamma):
    """Returns each position's loss, from a Python loop over the network's public call."""
    apply = jax.jit(net.apply)
    losses = np.zeros(sequences.mask.shape)
    for row in range(len(losses)):
        steps = jax.tree.map(lambda x, row=row: x[row], sequences.steps)
        positions = np.flatnonzero(sequences.mask[row])
        at_obs, at_next_obs = {}, {}
        for name, variables in (("online", params), ("target", target_params)):
            carry = stored[row, positions[0]][None]
            for t in positions:
                out = apply(variables, steps.obs[t][None], carry, sequences.is_first[row, t][None])
                at_obs[name, t], carry = out, out.carry
                at_next_obs[name, t] = apply(
                    variables, steps.next_obs[t][None], carry, np.zeros(1, bool)
                )
        for t in np.flatnonzero(sequences.loss_mask[row]):
            reward = 0.0
            for last in range(t, t + n_step):
                reward += gamma ** (last - t) * steps.reward[last]
                if steps.terminated[last] or steps.truncated[last] or last == positions[-1]:
                    break
            discount = 0.0 if steps.terminated[last] else gamma ** (last - t + 1)
            step = (steps.action[t][None], np.float32([reward]), np.float32([discount]))
            online, target = at_obs["online", t], at_next_obs["target", last]
            selector = at_next_obs["online" if net.double_q else "target", last].q_values
            if net.num_atoms == 1:
                info = jax.jit(dqn.q_loss)(online.q_values, *step, target.q_values, selector)
            else:
                info = jax.jit(dqn.categorical_loss)(
                    online.atoms, online.logits, *step, target.logits, selector
                )
            losses[row, t] = info.loss[0]
    return losses


@pytest.mark.slow_except("{}")
@pytest.mark.parametrize(
    "options", [{}, {"double_q": False}, {"num_atoms": 7, "v_min": -3.0, "v_max": 3.0}], ids=str
)
def test_every_position_agrees_with_the_reference_loop(options):
    net, sequences = dqn.DQN(3, ENCODER, **options), make_random_sequences(0, row_count=10)
    params = init_online_and_target(net, sequences.steps.obs[:, 0])
    stored = np.random.default_rng(1).normal(size=(10, 7, 4)).astype(np.float32)
    loss = jax.jit(functools.partial(dqn.sequence_loss, net, *params, sequences, carry=stored))
    for n_step in (1, 3, 9):
        value, info = loss(n_step=n_step, gamma=0.8)
        expected = compute_reference_losses(net, *params, sequences, stored, n_step, 0.8)
        assert_close(info.loss, expected)
        means = expected.sum(1) / sequences.loss_mask.sum(1)
        assert_close(value, np.mean(sequences.weight * means))
        assert not np.asarray(info.priority)[~sequences.loss_mask].any()


@pytest.mark.slow
def test_the_burn_in_affects_the_loss_but_gets_no_gradient():
    net, sequences = dqn.DQN(3, ENCODER), make_random_sequences(2)
    params = init_online_and_target(net, sequences.steps.obs[:, 0])

    @jax.jit
    @jax.value_and_grad
    def compute_loss(obs):
        changed = sequences.replace(steps=sequences.steps.replace(obs=obs))
        return dqn.sequence_loss(net, *params, changed, n_step=2)[0]

    value, gradient = compute_loss(sequences.steps.obs)
    assert (np.asarray(gradient).any(axis=-1) == sequences.loss_mask).all()
    assert compute_loss(jnp.asarray(sequences.steps.obs).at[:, :2].add(1))[0] != value


def test_invalid_arguments_are_rejected():
    net, sequences = dqn.DQN(3, ENCODER), make_random_sequences(0)
    with pytest.raises(ValueError, match="carry has shape"):
        dqn.sequence_loss(net, {}, {}, sequences, carry=np.zeros((6, 4)))
    with pytest.raises(ValueError, match="gamma must be in"):
        dqn.sequence_loss(net, {}, {}, sequences, gamma=1.5)
    with pytest.raises(ValueError, match="Recurrent"):
        dqn.sequence_loss(dqn.DQN(3), {}, {}, sequences)
    vector = sequences.replace(steps=sequences.steps.replace(reward=np.zeros((6, 7, 2))))
    with pytest.raises(ValueError, match="vector reward"):
        dqn.sequence_loss(net, {}, {}, vector)
