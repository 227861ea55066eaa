"""The untimed parts of `benchmarks.gpu.on_device`: results that a GPU could compute differently."""

import argparse
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as replay
from benchmarks.learning.common import run_training

NUM_ENVS, EPISODE_LENGTH, STACK_SIZE, FRAME_SHAPE = 16, 100, 4, (84, 84)


def make_frame(step_id, offset):
    """Returns the frame `offset` steps after the `obs` of a step, or zeros before its episode."""
    time, env = jnp.divmod(step_id, NUM_ENVS)
    episode, position = jnp.divmod(time, EPISODE_LENGTH)
    frame_id = (episode * (EPISODE_LENGTH + 1) + position + offset) * NUM_ENVS + env
    pixels = jnp.arange(np.prod(FRAME_SHAPE), dtype=jnp.uint32).reshape(FRAME_SHAPE)
    hashed = (frame_id.astype(jnp.uint32) + 1) * (2 * pixels + 1) * np.uint32(2654435761)
    return jnp.where(position + offset >= 0, hashed >> 24, 0).astype(jnp.uint8)


def make_step(step_id):
    """Returns the step `time * NUM_ENVS + env`, whose action is that number."""
    is_last = step_id // NUM_ENVS % EPISODE_LENGTH == EPISODE_LENGTH - 1
    obs, next_obs = make_frame(step_id, 0), make_frame(step_id, 1)
    return replay.Transition(obs, step_id, 0.0, next_obs, is_last, False)


def count_corrupt_rows(batch):
    make_stack = jax.vmap(jax.vmap(make_frame, (None, 0)), (0, None))
    offsets = jnp.arange(1 - STACK_SIZE, 1)
    is_equal = batch.obs == make_stack(batch.action, offsets)
    is_equal &= batch.next_obs == make_stack(batch.action, offsets + 1)
    return (~(is_equal.all((1, 2, 3)) & batch.valid)).sum()


def check_frames(capacity):
    """Overfills a buffer of Atari frames, then reads back every stored step and a sampled batch."""
    options = {"num_envs": NUM_ENVS, "frame_stack": STACK_SIZE, "min_mean_episode_length": 20}
    state = replay.init(jax.jit(make_step)(0), capacity, **options)
    block = np.arange(EPISODE_LENGTH * NUM_ENVS, dtype=np.int32)

    @functools.partial(jax.jit, donate_argnums=0)
    def add_block(state, step_ids):
        return replay.add(state, jax.vmap(jax.vmap(make_step))(step_ids.reshape(-1, NUM_ENVS)))

    @jax.jit
    def read_block(state, positions):
        batch = replay.get(
            state, replay.index_by_age(state, *jnp.divmod(positions, NUM_ENVS)[::-1])
        )
        return count_corrupt_rows(batch), batch.action

    added_count = (capacity // len(block) * 5 // 4 + 1) * len(block)
    for start in range(0, added_count, len(block)):
        state = add_block(state, start + block)
    results = [read_block(state, start + block) for start in range(0, capacity, len(block))]
    counts, step_ids = zip(*jax.device_get(results), strict=True)
    batch = replay.sample(state, jax.random.key(0), len(block))
    corrupt_count = sum(counts) + int(jax.jit(count_corrupt_rows)(batch))
    expected_ids = np.arange(added_count - capacity, added_count)
    missing_count = len(np.setdiff1d(expected_ids, np.concatenate(step_ids)))
    return corrupt_count == missing_count == 0, (
        f"{capacity:,} frames in {replay.nbytes(state) / 2**32:.2f} x 2**32 bytes: "
        f"{corrupt_count} corrupt rows, {missing_count} missing steps"
    )


def check_duplicate_indices(capacity, batch_size):
    """Checks that the largest of duplicate priorities wins, and that the tree sums the winners."""
    rng, step_ids = np.random.default_rng(0), np.arange(capacity, dtype=np.int32)
    zeros = np.zeros(capacity, np.float32)
    steps = replay.Transition(zeros, step_ids, zeros, zeros, zeros == 0, zeros != 0)
    # A few steps hold most of the mass, so a batch has duplicates at any capacity.
    expected = np.where(rng.random(capacity) < 100 / capacity, capacity, 1).astype(np.float32)
    state = replay.init(jax.tree.map(lambda x: x[0], steps), capacity, alpha=1.0)
    state, duplicate_count, error = replay.add(state, steps, priority=expected), 0, 0.0
    for seed in range(5):
        batch = replay.sample(state, jax.random.key(seed), batch_size)
        rows = np.asarray(batch.action)
        probability = expected[rows] / expected.sum(dtype=np.float64)
        error = max(error, np.abs(np.asarray(batch.probability) / probability - 1).max())
        priority = expected[rows] * rng.uniform(0.1, 1, batch_size).astype(np.float32)
        state = replay.update_priorities(state, batch.index, priority, donate=True)
        expected[rows] = 0
        np.maximum.at(expected, rows, priority)
        duplicate_count += batch_size - len(np.unique(rows))
    mismatch_count = int((replay.priorities(state) != expected).sum())
    return mismatch_count == 0 and error < 1e-4 and duplicate_count > 0, (
        f"{duplicate_count:,} duplicate indices in {capacity:,} steps: {mismatch_count} wrong "
        f"priorities, relative error of probabilities {error:.1e}"
    )


def check_training(command, min_return):
    result = run_training(f"{command} --devices 1")
    best, last = result.returns.max(), result.returns[0, -1]
    return best >= min_return, (
        f"{command}: best greedy return {best:.1f} (required {min_return}), last {last:.1f}, "
        f"{result.seconds:.0f} s"
    )


# Each check with its arguments: at full size, and for `--tiny`.
CHECKS = {
    "correctness": [
        (check_frames, (1_000_000,), (3200,)),
        (check_duplicate_indices, (1000, 32_768), (1000, 256)),
        (check_duplicate_indices, (1_000_000, 4096), None),
    ],
    "training": [
        (check_training, ("CartPole-v1 --steps 50000", 475), ("CartPole-v1 --steps 1000", 1)),
        (check_training, ("Breakout-MinAtar --steps 300000", 9), None),
    ],
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.checks", description=__doc__)
    parser.add_argument("part", choices=CHECKS)
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, as a smoke test")
    args = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")

    def run_check(check, check_args):
        has_passed, message = check(*check_args)
        print(f"{'PASSED' if has_passed else 'FAILED'} {message}")
        return has_passed

    calls = [(check, tiny if args.tiny else full) for check, full, tiny in CHECKS[args.part]]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(run_check, *call) for call in calls if call[1]]
    sys.exit(not all([future.result() for future in futures]))


if __name__ == "__main__":
    main()
