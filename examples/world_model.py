"""A recurrent world model, fed as Dreamer's is: by an online queue and by uniform windows.

The model predicts rewards. An episode shows a cue at its first step only, and that cue decides the
reward at all of its 64 steps. Windows are 8 steps long, so most do not hold the cue: they can be
predicted only from the latent state that was stored with the step before them. The script trains
twice: with windows that start from the latent states written back, and with windows from zeros.
"""

import argparse
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxreplay as replay

NUM_ENVS, UPDATE_COUNT, LENGTH, WINDOWS, LATENT = 8, 1_500, 8, 24, 32
STEPS_PER_UPDATE, CUES, EPISODE_LENGTH = 4, 4, 64
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(5e-3))


def reset_env(key):
    return {"cue": jax.random.randint(key, (), 1, CUES + 1), "time": 0}


def step_env(key, state):
    """Returns the next state, and this step, whose observation is 0 while the cue is hidden."""
    is_first, is_last = state["time"] == 0, state["time"] == EPISODE_LENGTH - 1
    step = {"obs": state["cue"] * is_first, "reward": state["cue"], "is_first": is_first}
    next_state = state | {"time": state["time"] + 1}
    return jax.tree.map(lambda x, y: jnp.where(is_last, x, y), reset_env(key), next_state), step


def collect_steps(key, env_state, length):
    """Returns the environments' next state, and `[length, E]` steps."""
    keys = jax.random.split(key, (length, len(env_state["time"])))
    return jax.lax.scan(lambda state, keys: jax.vmap(step_env)(keys, state), env_state, keys)


class Cell(nn.Module):
    @nn.compact
    def __call__(self, latent, step):
        """Returns the next latent state, and the logits of the step's reward, an integer."""
        latent = jnp.where(step["is_first"][:, None], 0, latent)
        latent, _ = nn.GRUCell(LATENT)(latent, nn.Embed(CUES + 1, 8)(step["obs"]))
        return latent, (nn.Dense(CUES + 1)(latent), latent)


MODEL = nn.scan(
    Cell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1
)()


def compute_loss(params, sequences, use_stored):
    """Returns the loss, the new latent states, and which rewards are predicted correctly.

    `sequences` is `[B, 1 + LENGTH]`. Its first step only provides the initial latent state.
    """
    steps = jax.tree.map(lambda x: x[:, 1:], sequences.steps)
    _, (logits, latents) = MODEL.apply(params, sequences.steps["latent"][:, 0] * use_stored, steps)
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, steps["reward"])
    # A row is invalid if its environment had no complete sequence.
    return jnp.mean(errors * sequences.valid[:, None]), (
        latents,
        logits.argmax(-1) == steps["reward"],
    )


def train(key, use_stored):
    """Returns the parameters, their final accuracy on windows, and the queue's counts."""

    def train_step(carry, key):
        params, opt_state, buffer, cursor, env_state = carry
        env_key, sample_key = jax.random.split(key)
        env_state, steps = collect_steps(env_key, env_state, STEPS_PER_UPDATE)
        buffer = replay.add(buffer, steps | {"latent": jnp.zeros((*steps["obs"].shape, LATENT))})

        # The queue returns each step once, in order, so that every step gets a latent state.
        queued, cursor = replay.read_next(buffer, cursor, LENGTH, burn_in=1, full=True)
        windows = replay.sample_sequences(buffer, sample_key, WINDOWS, LENGTH, burn_in=1, full=True)
        sequences = jax.tree.map(lambda *x: jnp.concatenate(x), windows, queued)

        grads, (latents, is_correct) = jax.grad(compute_loss, has_aux=True)(
            params, sequences, use_stored
        )
        updates, opt_state = OPTIMIZER.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
        new = {"latent": latents}  # The other leaves are kept.
        buffer = replay.update_extras(buffer, sequences.step_index[:, 1:], new)
        counts = {"queued": queued.loss_mask.sum(), "missed": cursor.missed.sum()}
        return (params, opt_state, buffer, cursor, env_state), (is_correct[:WINDOWS].mean(), counts)

    key, env_key, model_key = jax.random.split(key, 3)
    env_state = jax.vmap(reset_env)(jax.random.split(env_key, NUM_ENVS))
    example = {"obs": 0, "reward": 0, "is_first": False, "latent": jnp.zeros(LATENT)}
    buffer = replay.init_items(example, 1_024, num_envs=NUM_ENVS, prioritized=False)
    one_step = jax.tree.map(lambda x: jnp.asarray(x)[None, None], example)
    params = MODEL.init(model_key, jnp.zeros((1, LATENT)), one_step)
    carry = params, OPTIMIZER.init(params), buffer, replay.Cursor.at_oldest(buffer), env_state
    (params, *_), (accuracy, counts) = jax.lax.scan(
        train_step, carry, jax.random.split(key, UPDATE_COUNT)
    )
    return params, accuracy[-100:].mean(), jax.tree.map(jnp.sum, counts)


@jax.jit
def train_and_evaluate(key, use_stored):
    """Trains, and then also predicts the last reward of 1,000 new episodes from their starts."""
    train_key, reset_key, test_key = jax.random.split(key, 3)
    params, on_windows, counts = train(train_key, use_stored)
    env_state = jax.vmap(reset_env)(jax.random.split(reset_key, 1_000))
    steps = jax.tree.map(jnp.transpose, collect_steps(test_key, env_state, EPISODE_LENGTH)[1])
    _, (logits, _) = MODEL.apply(params, jnp.zeros((1_000, LATENT)), steps)
    on_episodes = jnp.mean(logits[:, -1].argmax(axis=-1) == steps["reward"][:, -1])
    return {"windows": on_windows, "episodes": on_episodes} | counts


def compute_results(seed):
    variants = {"with": True, "without": False}
    scores = {
        name: train_and_evaluate(jax.random.key(seed), stored) for name, stored in variants.items()
    }
    return jax.tree.map(lambda x: round(x.item(), 3), scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(compute_results(parser.parse_args().seed)))
