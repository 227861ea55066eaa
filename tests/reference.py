"""A naive buffer: lists of episodes of steps, added one at a time. It is independent code."""

import dataclasses
import math

import jax
import numpy as np

import jaxreplay as replay


@dataclasses.dataclass(eq=False)
class Episode:
    env: int
    steps: list = dataclasses.field(default_factory=list)

    @property
    def ended(self):
        return self.steps[-1].terminated or self.steps[-1].truncated

    @property
    def stored(self):
        return [step for step in self.steps if step.stored]


@dataclasses.dataclass(eq=False)
class Step:
    episode: Episode
    number: int
    obs: object
    next_obs: object
    shares_slot: bool  # Whether `obs` reuses the slot of the previous `next_obs`.
    action: object
    reward: np.ndarray
    terminated: bool
    truncated: bool
    extras: object
    priority: float
    flagged: bool  # Whether it was added with `truncated`.
    stored: bool = True


def is_equal(a, b):
    return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


def is_identical(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.asarray(x).tobytes() == np.asarray(y).tobytes() for x, y in pairs)


def is_close(a, b):
    """The histories' observations differ either by one rounding step, or by 1 or more."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.allclose(np.float64(x), np.float64(y), rtol=0, atol=0.01) for x, y in pairs)


def make_zeros_like(tree):
    return jax.tree.map(np.zeros_like, tree)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@dataclasses.dataclass
class Reference:
    capacity: int
    num_envs: int | None = None
    prioritized: bool = True
    alpha: float = 0.6
    weight_norm: str = "batch"
    frame_stack: int | None = None
    stack_padding: str = "zeros"
    min_mean_episode_length: int = 1
    evict: str = "step"
    continuity: str = "observations"

    def __post_init__(self):
        self.rings = [[] for _ in range(self.num_envs or 1)]
        self.ring_capacity = math.ceil(self.capacity / len(self.rings))
        self.stack_depth = self.frame_stack or 1
        extra_slots = math.ceil(self.ring_capacity / self.min_mean_episode_length)
        self.frame_capacity = (
            self.ring_capacity + extra_slots + max(self.stack_depth, 2 * self.stack_depth - 2)
        )
        self.default_priority = 1.0
        self.counts = {field.name: 0 for field in dataclasses.fields(replay.Stats)}

    @property
    def steps(self):
        return [step for ring in self.rings for step in ring]

    @property
    def episodes(self):
        return list(dict.fromkeys(step.episode for step in self.steps))

    def add(self, rows):
        """Adds `(env, transition, priority or None)` rows, as one call."""
        default = self.default_priority
        for env, transition, priority in rows:
            priority = None if priority is None else self._validate_priority(priority)
            self._add(env, transition, priority or default)

    def _validate_priority(self, priority):
        if not self.prioritized:
            return None
        if not np.isfinite(priority):
            self.counts["priorities_rejected"] += 1
            return None
        priority = float(np.float32(min(max(abs(priority), 1e-6), 1e20)))
        self.default_priority = max(self.default_priority, priority)
        return priority

    def _add(self, env, new, priority):
        ring = self.rings[env]
        last = ring[-1] if ring else None
        flags = bool(new.terminated), bool(new.truncated)
        if last:
            compares_obs = self.continuity == "observations"
            is_continuous = (is_close if compares_obs else is_identical)(last.next_obs, new.obs)
            is_exempt = is_identical(last.obs, last.next_obs) or (last.flagged and last.terminated)
            if is_continuous and not is_exempt:
                self.counts["suspect_resets"] += last.flagged and compares_obs
                self.counts["suspect_filler"] += last.terminated
            if compares_obs and not is_continuous:
                self.end_episode(env)
        if last is None or last.episode.ended:
            episode = Episode(env)
            self.counts["episodes_added"] += 1
        else:
            episode = last.episode
        number = len(episode.steps)
        obs_fields = new.obs, new.next_obs, number > 0 and is_identical(last.next_obs, new.obs)
        step = Step(
            episode,
            number,
            *obs_fields,
            new.action,
            new.reward,
            *flags,
            new.extras,
            priority,
            flags[1],
        )
        episode.steps.append(step)
        ring.append(step)
        self.counts["steps_added"] += 1
        if len(ring) > self.ring_capacity:
            self._evict(ring)
        while self._count_needed_frames(ring) > self.frame_capacity:
            self.counts["steps_evicted_early"] += self._evict(ring)

    def _count_needed_frames(self, ring):
        """Counts all slots from the oldest step's oldest frame on."""
        oldest = ring[0]
        _, *others = (
            oldest.episode.steps[max(oldest.number - self.stack_depth + 1, 0) : oldest.number]
            + ring
        )
        return 2 + sum(1 if step.shares_slot else 2 for step in others)

    def _evict(self, ring):
        evicted = ring[:1]
        if self.evict == "episode" and ring[0].episode is ring[-1].episode:
            self.counts["steps_trimmed"] += 1
        elif self.evict == "episode":
            evicted = ring[0].episode.stored
        for step in evicted:
            step.stored = False
            ring.remove(step)
        return len(evicted)

    def clear(self):
        for step in self.steps:
            step.stored = False
        self.rings, self.default_priority = [[] for _ in self.rings], 1.0

    def end_episode(self, env):
        if self.rings[env] and not self.rings[env][-1].episode.ended:
            self.rings[env][-1].truncated = True
            self.counts["episodes_interrupted"] += 1

    def update(self, steps, priorities):
        new = {}
        for step, priority in zip(steps, priorities, strict=True):
            if step is None or not self.prioritized:
                continue
            if not step.stored:
                self.counts["priorities_stale"] += 1
            elif priority := self._validate_priority(priority):
                new[step] = max(new.get(step, 0), priority)
        for step, priority in new.items():
            step.priority = priority

    def compute_stats(self):
        counts = self.counts | {
            "steps_stored": len(self.steps),
            "steps_evicted": self.counts["steps_added"] - len(self.steps),
            "episodes_stored": len(self.episodes),
            "episodes_evicted": self.counts["episodes_added"] - len(self.episodes),
        }
        return replay.Stats(**counts)

    def compute_mass(self, step):
        return min(max(step.priority**self.alpha, 1e-12), 1e20) if self.prioritized else 1.0

    def compute_probability(self, step):
        return self.compute_mass(step) / sum(map(self.compute_mass, self.steps))

    def compute_weights(self, drawn, beta):
        def compute_raw_weight(step):
            return (len(self.steps) * self.compute_probability(step)) ** -beta

        largest = max(map(compute_raw_weight, drawn if self.weight_norm == "batch" else self.steps))
        return [compute_raw_weight(step) / largest for step in drawn]

    def get_transition(self, step, stacked=True):
        obs, next_obs = step.obs, step.next_obs
        if stacked and self.frame_stack:
            frames = [earlier.obs for earlier in step.episode.steps[: step.number + 1]]
            padding = frames[0] if self.stack_padding == "repeat" else make_zeros_like(frames[0])
            frames = [padding] * self.stack_depth + frames
            obs, next_obs = (
                stack_trees(frames[-self.stack_depth :]),
                stack_trees([*frames, next_obs][-self.stack_depth :]),
            )
        return replay.Transition(
            obs, step.action, step.reward, next_obs, step.terminated, step.truncated, step.extras
        )

    def get_row(self, step, n_step, gamma):
        """Returns the fields of a `Batch` row, except for its index and weight."""
        window = step.episode.steps[step.number : step.number + n_step]
        first, last = self.get_transition(step), self.get_transition(window[-1])
        return {
            "obs": first.obs,
            "action": first.action,
            "reward": sum(gamma**j * other.reward for j, other in enumerate(window)),
            "next_obs": last.next_obs,
            "terminated": last.terminated,
            "truncated": last.truncated,
            "extras": first.extras,
            "last_extras": last.extras,
            "episode_step": step.number,
            "discount": 0.0 if last.terminated else gamma ** len(window),
            "n_step": len(window),
            "priority": step.priority,
            "probability": self.compute_probability(step),
            "valid": True,
        }

    def get_step_at_offset(self, step, n, cross_episodes=False):
        ring = self.rings[step.episode.env]
        position = ring.index(step) + n
        if 0 <= position < len(ring) and (cross_episodes or ring[position].episode is step.episode):
            return ring[position]
        return None
