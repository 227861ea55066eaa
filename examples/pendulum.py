"""TD3 (Fujimoto et al. 2018) on gymnax's Pendulum, with prioritised three-step replay.

Pendulum's episodes end only by truncation, so every window must bootstrap. `batch.discount`
ensures that, provided that `next_obs` is the observation from before the reset.
"""

import argparse
import json

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

import jaxreplay as replay

NUM_ENVS, ACTOR_UPDATE_COUNT, BATCH_SIZE, N_STEP, GAMMA, TAU, POLICY_DELAY = (
    4,
    5_000,
    128,
    3,
    0.98,
    0.02,
    2,
)
ENV, ENV_PARAMS = gymnax.make("Pendulum-v1")
OPTIMIZER = optax.adam(1e-3)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(1)(x)


def compute_action(actor, obs):
    """Returns actions in [-1, 1], `[B, 1]`."""
    return jnp.tanh(MLP().apply(actor, obs))


def compute_q_value(critic, obs, action):
    return MLP().apply(critic, jnp.concatenate([obs, action], axis=-1))[:, 0]


def add_noise(key, action, scale):
    return (action + (scale * jax.random.normal(key, action.shape)).clip(-0.5, 0.5)).clip(-1, 1)


def reset_envs(key, count):
    return jax.vmap(ENV.reset)(jax.random.split(key, count))


def step_envs(key, env_state, action):
    keys = jax.random.split(key, len(action))
    return jax.vmap(ENV.step)(keys, env_state, action * ENV_PARAMS.max_torque)


def apply_gradients(model, grads):
    params, opt_state = model
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state


def compute_critic_loss(critics, targets, batch, key):
    target_actor, target_critics = targets
    next_action = add_noise(key, compute_action(target_actor, batch.next_obs), 0.2)
    next_value = jnp.minimum(
        *(compute_q_value(x, batch.next_obs, next_action) for x in target_critics)
    )
    target = batch.reward + batch.discount * next_value
    first, second = (compute_q_value(x, batch.obs, batch.action) - target for x in critics)
    return jnp.mean(batch.weight * (first**2 + second**2)), first


def compute_actor_loss(actor, critics, obs):
    return -compute_q_value(critics[0], obs, compute_action(actor, obs)).mean()


def train(key):
    """Returns the actor's parameters."""

    def train_step(carry, key):
        actor, critics, targets, buffer, obs, env_state = carry

        def step(carry, key):
            critics, buffer, obs, env_state = carry
            act_key, env_key, sample_key, noise_key = jax.random.split(key, 4)
            action = add_noise(act_key, compute_action(actor[0], obs), 0.2)
            new_obs, env_state, reward, *flags, info = step_envs(env_key, env_state, action)
            transition = replay.Transition(obs, action, reward, info["final_observation"], *flags)
            buffer = replay.add(buffer, transition)

            batch = replay.sample(buffer, sample_key, BATCH_SIZE, n_step=N_STEP, gamma=GAMMA)
            grads, error = jax.grad(compute_critic_loss, has_aux=True)(
                critics[0], targets, batch, noise_key
            )
            buffer = replay.update_priorities(buffer, batch.index, error)
            return (apply_gradients(critics, grads), buffer, new_obs, env_state), batch.obs

        (critics, *rest), sampled_obs = jax.lax.scan(
            step, (critics, buffer, obs, env_state), jax.random.split(key, POLICY_DELAY)
        )
        actor = apply_gradients(
            actor, jax.grad(compute_actor_loss)(actor[0], critics[0], sampled_obs[-1])
        )
        targets = optax.incremental_update((actor[0], critics[0]), targets, TAU)
        return (actor, critics, targets, *rest), None

    key, env_key, actor_key, *critic_keys = jax.random.split(key, 5)
    obs, env_state = reset_envs(env_key, NUM_ENVS)
    example = replay.Transition(obs[0], jnp.zeros(1), 0.0, obs[0], False, False)
    buffer = replay.init(example, 50_000, num_envs=NUM_ENVS)
    params = MLP().init(actor_key, obs), [MLP().init(x, jnp.zeros((1, 4))) for x in critic_keys]
    actor, critics = ((x, OPTIMIZER.init(x)) for x in params)
    carry = actor, critics, params, buffer, obs, env_state
    (actor, *_), _ = jax.lax.scan(train_step, carry, jax.random.split(key, ACTOR_UPDATE_COUNT))
    return actor[0]


@jax.jit
def compute_mean_return(key):
    """Trains, and returns the mean return of 200 episodes without exploration noise."""
    train_key, reset_key, test_key = jax.random.split(key, 3)
    actor = train(train_key)

    def step(carry, key):
        obs, env_state = carry
        obs, env_state, reward, *_ = step_envs(key, env_state, compute_action(actor, obs))
        return (obs, env_state), reward

    keys = jax.random.split(test_key, ENV_PARAMS.max_steps_in_episode)
    _, rewards = jax.lax.scan(step, reset_envs(reset_key, 200), keys)
    return rewards.sum(axis=0).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    key = jax.random.key(parser.parse_args().seed)
    print(json.dumps({"return": round(float(compute_mean_return(key)), 1)}))
