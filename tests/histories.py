"""Applies one random history to a buffer and the reference, and compares their results."""

import dataclasses
import itertools
import warnings

import chex
import jax
import numpy as np

import jaxreplay as replay
from tests.reference import Reference, make_zeros_like, stack_trees


def make_observation(name):
    """If `name` ends in .5, the result differs from that of `int(name)` in the last bit."""
    position, integer = np.float32([int(name), -int(name)]), int(name)
    position[0] = position[0] if name == integer else np.nextafter(position[0], np.float32(np.inf))
    return {
        "at": position,
        "bits": (integer >> np.arange(9)) % 2 == 1,
        "tile": np.uint8(integer % 251),
    }


def make_transition(name, obs, next_obs, terminated=False, truncated=False):
    """Every field encodes `name`. Some leaves are packed in rows, and some are not."""
    extras = {"half": np.int16(name), "state": np.arange(9, dtype=np.float32) + name}
    reward = np.float32([name % 7, -(name % 2)])
    obs, next_obs = make_observation(obs), make_observation(next_obs)
    return replay.Transition(obs, np.int32(name), reward, next_obs, terminated, truncated, extras)


EXAMPLE = make_transition(0, 0, 0)


def index_tree(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        x, y = np.asarray(x), np.asarray(y)
        assert x.shape == y.shape, (path, x, y)
        is_exact = x.dtype.kind != "f" or "obs" in jax.tree_util.keystr(path)
        is_close = x == y if is_exact else np.isclose(x, y, rtol=2e-5, atol=0)
        assert is_close.all(), (path, x, y)


def assert_identical(actual, expected):
    chex.assert_trees_all_equal_structs(actual, expected)
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)), strict=True)


def get_stats_ignoring_warnings(state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return replay.stats(state)


class History:
    """A buffer and a reference that have received the same calls."""

    def __init__(self, seed, capacity, **options):
        self.rng = np.random.default_rng(seed)
        self.state = replay.init(EXAMPLE, capacity, **options)
        self.reference = Reference(capacity, **options)
        self.env_axes = (options["num_envs"],) if options.get("num_envs") else ()
        self.names = itertools.count(1)
        self.current = [next(self.names) for _ in self.reference.rings]
        self.known = {}  # Steps by their action.

    def make_key(self):
        return jax.random.key(self.rng.integers(2**31))

    def make_next_step(self, env, end_probability):
        """Ends episodes in every way: by either flag, both, or a reset with none.

        Within an episode, one `obs` in four differs from the previous `next_obs` by one ULP.
        """
        name, obs = next(self.names), self.current[env]
        end = self.rng.integers(5) if self.rng.random() < end_probability else None
        self.current[env] = name if end in (None, 4) else next(self.names)
        self.current[env] += 0.5 * (self.rng.random() < 0.25)
        return make_transition(name, obs, name, end in (0, 1), end in (1, 2, 4))

    def draw_priorities(self, shape):
        edge_case = self.rng.choice([0, np.nan, np.inf, -3.0, 1e-9, 50.0], shape)
        return np.where(self.rng.random(shape) < 0.2, edge_case, self.rng.uniform(0.1, 4, shape))

    def add(self, length=None, masked=False, end_probability=None):
        """Adds one step or a chunk; if `masked`, with a mask and with priorities."""
        rng, shape = self.rng, (length or 1, len(self.current))
        end_probability = (
            rng.choice([0.02, 0.3, 0.9]) if end_probability is None else end_probability
        )
        mask = rng.random(shape) < (0.7 if masked else 1)
        priority, rows, added = self.draw_priorities(shape), [], []
        for t, env in np.ndindex(shape):
            if not mask[t, env]:
                rows.append(make_transition(-1, -2, -3, True, True))
                continue
            rows.append(self.make_next_step(env, end_probability))
            added.append((env, rows[-1], priority[t, env] if masked else None))
        leading = ((length,) if length else ()) + self.env_axes
        chunk = jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), stack_trees(rows))
        options = {"mask": mask.reshape(leading), "priority": priority.reshape(leading)}
        self.state = replay.add(self.state, chunk, donate=True, **(options if masked else {}))
        self.reference.add(added)
        self.known |= {int(step.action): step for step in self.reference.steps}

    def add_to_one(self, length=4):
        """Adds a chunk to a single environment."""
        env = int(self.rng.integers(len(self.current)))
        rows = [self.make_next_step(env, 0.3) for _ in range(length)]
        self.state = replay.add(self.state, stack_trees(rows), env=env, donate=True)
        self.reference.add([(env, row, None) for row in rows])
        self.known |= {int(step.action): step for step in self.reference.steps}

    def clear(self):
        self.state = replay.clear(self.state)
        self.reference.clear()

    def end_episodes(self):
        mask = self.rng.random(self.env_axes) < 0.5
        self.state = replay.end_episodes(self.state, mask)
        for env in np.flatnonzero(mask):
            self.reference.end_episode(env)

    def get_steps(self, actions):
        """Returns the reference's step for each action, or `None` for the 0 of an invalid row."""
        return [self.known[name] if name else None for name in np.ravel(actions).tolist()]

    def update(self, batch):
        priority = self.draw_priorities(batch.valid.shape)
        self.state = replay.update_priorities(self.state, batch.index, priority)
        self.reference.update(self.get_steps(batch.action), priority.ravel())

    def check_rows(self, batch, steps, n_steps, gamma, weights):
        """Compares every field of every row; a step of `None` must be all zeros."""
        batch = jax.device_get(batch)
        for i, (step, n_step, weight) in enumerate(zip(steps, n_steps, weights, strict=True)):
            row = index_tree(batch, i)
            if step is None:
                assert_identical(row, make_zeros_like(row))
                continue
            assert step.stored
            fields = {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
            del fields["index"]
            assert_same(fields, self.reference.get_row(step, n_step, gamma) | {"weight": weight})

    def sample(self, n_step=3, batch_size=6):
        batch = replay.sample(
            self.state, self.make_key(), batch_size, n_step=n_step, gamma=0.5, beta=0.7
        )
        steps = self.get_steps(batch.action)
        assert all(steps) if self.reference.steps else not any(steps)
        weights = self.reference.compute_weights(steps, 0.7) if all(steps) else steps
        self.check_rows(batch, steps, [n_step] * batch_size, 0.5, weights)
        return batch

    def check_run(self, run, mask, expected):
        """Compares `[L]` steps with a list in which `None` marks a masked position."""
        assert mask.tolist() == [step is not None for step in expected]
        zeros = make_zeros_like(index_tree(run, 0))
        assert_same(
            run, stack_trees([self.reference.get_transition(x) if x else zeros for x in expected])
        )

    def check_listing(self):
        reference = self.reference
        np.testing.assert_equal(
            vars(get_stats_ignoring_warnings(self.state)), vars(reference.compute_stats())
        )
        if not reference.steps:
            return
        actual_episodes = replay.episodes(self.state)
        assert len(actual_episodes) == len(reference.episodes)
        for episode, expected in zip(actual_episodes, reference.episodes, strict=True):
            is_complete = expected.ended and expected.steps[0].stored
            assert (episode.env, episode.complete) == (expected.env, is_complete)
            steps = [reference.get_transition(step, stacked=False) for step in expected.stored]
            assert_same(episode.steps, stack_trees(steps))
