"""Tests `resize` and `merge` against the naive reference, also after further calls of `add`."""

import copy
import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.buffer import steps
from jaxreplay.resizing import copying
from tests import small
from tests.histories import History, assert_identical, assert_same, get_stats_ignoring_warnings
from tests.reference import Episode, Reference, stack_trees
from tests.small import get_all_indices, get_all_rows, make_buffer, make_episode


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(copying, "_BLOCK_BYTES", 256)
    monkeypatch.setattr(copying, "_MAX_SPAN_LENGTH", 3)


class ResizedReference(Reference):
    """A reference whose rings may hold several cut episodes."""

    def _count_needed_frames(self, ring):
        total = 0
        for _, (first, *rest) in itertools.groupby(ring, lambda step: step.episode):
            earlier = first.episode.steps[
                max(first.number - self.stack_depth + 1, 0) : first.number
            ]
            total += 2 + sum(1 if step.shares_slot else 2 for step in [*earlier, first, *rest][1:])
        return total

    def append_segment(self, env, segment, is_running):
        """Appends copies of consecutive steps of one episode to a ring."""
        prefix, new = segment[0].episode.steps[: segment[-1].number + 1], Episode(env)
        assert prefix[segment[0].number :] == segment
        new.steps = [dataclasses.replace(x, episode=new, stored=x in segment) for x in prefix]
        self.rings[env] += new.stored
        if not is_running:
            new.steps[-1].flagged = False
            self.end_episode(env)


def list_stackable_segments(old, depth):
    """Returns each episode's steps for which the old buffer has a stack of this depth."""

    def filter_stackable(stored):
        oldest_frame = max(stored[0].number - old.stack_depth + 1, 0)
        return [step for step in stored if max(step.number - depth + 1, 0) >= oldest_frame]

    return [segment for x in old.episodes if (segment := filter_stackable(x.stored))]


def make_resized_history(history, state, sources, capacity, options):
    """Returns a history of `state`, after checking that it kept the expected steps of `sources`."""
    parents = [source.reference for source in sources]
    old_options = {x.name: getattr(parents[0], x.name) for x in dataclasses.fields(Reference)}
    new = ResizedReference(**old_options | {"capacity": capacity} | options)
    new.default_priority = max(
        old.default_priority for old in parents if old.prioritized or old is parents[0]
    )
    new.counts = {name: sum(old.counts[name] for old in parents) for name in new.counts}
    segments = [
        segment for old in parents for segment in list_stackable_segments(old, new.stack_depth)
    ]
    if len(parents) == 1 and len(parents[0].rings) == len(new.rings):
        fill_same_rings(new, parents[0], segments)
    else:
        adopt_placement(new, parents, segments, state)
    if not new.prioritized:
        new.default_priority = 1.0
        new.counts |= {"priorities_stale": 0, "priorities_rejected": 0}
        for step in new.steps:
            step.priority = 1.0
    history = copy.copy(history)
    history.state, history.reference = state, new
    history.env_axes = (new.num_envs,) if new.num_envs else ()
    history.current = [*history.current, *itertools.islice(history.names, 3)][: len(new.rings)]
    history.known = {int(step.action): step for step in new.steps}
    return history


def fill_same_rings(new, old, segments):
    for segment in segments:
        new.append_segment(segment[0].episode.env, segment, is_running=True)
    for ring in new.rings:
        while len(ring) > new.ring_capacity:
            new._evict(ring)
        while new._count_needed_frames(ring) > new.frame_capacity:
            new.counts["steps_evicted_early"] += new._evict(ring)


def adopt_placement(new, parents, segments, state):
    """Reads the placement from `state`, since any is valid, but checks which steps were kept."""
    stackable = {int(step.action): step for segment in segments for step in segment}
    rings = [(number, ring) for number, old in enumerate(parents) for ring in old.rings]
    newest_last = sorted(
        (number, -age, env, int(step.action))
        for env, (number, ring) in enumerate(rings)
        for age, step in enumerate(x for x in reversed(ring) if int(x.action) in stackable)
    )
    fitting = [name for *_, name in newest_last][-new.ring_capacity * len(new.rings) :]
    if new.evict == "episode":
        complete = {segment[0].episode for segment in segments if int(segment[0].action) in fitting}
        newest = {ring[-1].episode for _, ring in rings if ring}
        new.counts["steps_trimmed"] += sum(
            step.episode in newest and name not in fitting for name, step in stackable.items()
        )
        fitting = [name for name in fitting if stackable[name].episode in complete | newest]
    episodes = replay.episodes(state)
    stored = [name for segment in episodes for name in segment.steps.action.tolist()]
    assert sorted(stored) == sorted(fitting[len(fitting) - len(stored) :])
    assert len(stored) == len(fitting) or new.min_mean_episode_length > 1
    new.counts["steps_evicted_early"] += len(fitting) - len(stored)
    kept_episodes = {stackable[name].episode for name in stored}
    new.counts["episodes_added"] += len(episodes) - len(kept_episodes)
    for segment in episodes:
        segment_steps = [stackable[name] for name in segment.steps.action.tolist()]
        new.append_segment(segment.env, segment_steps, is_running=False)
    assert all(new._count_needed_frames(ring) <= new.frame_capacity for ring in new.rings)


def resize_history(history, capacity, **options):
    state = replay.resize(history.state, capacity, **options)
    return make_resized_history(history, state, [history], capacity, options)


def check_history(history):
    """Compares every step's window, stacks and probability, and which episodes are complete."""
    reference, state = history.reference, history.state
    history.check_listing()
    capacity = replay.capacity(state)
    expected = (reference.steps + [None] * capacity)[:capacity]
    rows = replay.get(state, replay.index_at(state, np.arange(capacity)), n_step=3, gamma=0.5)
    history.check_rows(rows, expected, [3] * capacity, 0.5, [1.0] * capacity)
    # `sample_episodes` treats only this many of each ring's oldest episodes as cut.
    for ring, count in zip(reference.rings, steps.fetch_pointers(state).cut_episodes, strict=True):
        is_cut = [not x.steps[0].stored for x in dict.fromkeys(step.episode for step in ring)]
        assert is_cut == [number < count for number in range(len(is_cut))]
    return rows


def add_random_steps(history, round_count):
    for _ in range(round_count):
        history.add(3, masked=True, end_probability=history.rng.choice([0, 0, 0.3, 0.9]))
        check_history(history)


# Each lists every option, so any sequence of resizes among them compiles the same few programs.
DEFAULTS = {"prioritized": True, "min_mean_episode_length": 1, "evict": "step"}
WIDE = DEFAULTS | {"capacity": 21, "num_envs": 3, "frame_stack": 2}
DEEP = DEFAULTS | {"capacity": 18, "num_envs": 3, "frame_stack": 4, "min_mean_episode_length": 20}
SINGLE = DEFAULTS | {"capacity": 16, "num_envs": None, "frame_stack": None, "prioritized": False}
SINGLE |= {"evict": "episode"}


@pytest.mark.slow
def test_a_buffer_agrees_with_the_reference_through_resizes_and_further_steps():
    history, seen = History(1, **WIDE), set()
    for iteration, options in enumerate([DEEP, WIDE, SINGLE, DEEP, WIDE, SINGLE, WIDE] * 4):
        add_random_steps(history, history.rng.choice([0, 1, 6]) if iteration else 6)
        old, before = history, check_history(history)
        history = resize_history(history, **options)
        check_history(history)
        assert_identical(check_history(old), before)
        counts, old_counts = history.reference.counts, old.reference.counts
        seen |= {name for name in counts if counts[name] > old_counts[name]}
        seen |= {f"{count} cut" for count in steps.fetch_pointers(history.state).cut_episodes}
    # The history must have covered the edge cases.
    assert seen >= {"steps_evicted_early", "steps_trimmed", "episodes_added", "2 cut"}


@pytest.mark.slow
def test_merged_buffers_agree_with_the_reference_after_further_steps():
    for seed in range(4):
        first, second = History(seed, **WIDE), History(seed + 10, **SINGLE)
        second.names = first.names
        add_random_steps(first, 1 + seed)
        add_random_steps(second, 2 + 2 * seed)
        options = {name: x for name, x in DEEP.items() if name != "capacity"} if seed % 2 else {}
        capacity = (DEEP if options else WIDE)["capacity"]
        for step in second.reference.steps:
            step.priority = first.reference.default_priority
        state = replay.merge([first.state, second.state], capacity, **options)
        merged = make_resized_history(first, state, [first, second], capacity, options)
        check_history(merged)
        add_random_steps(merged, 4)


def get_rewards(state):
    return [segment.steps.reward.tolist() for segment in replay.episodes(state)]


@pytest.fixture(scope="module")
def three_episodes():
    """The first has had a step evicted, and the last is running."""
    finished = make_episode([1, 2, 3], "terminated"), make_episode([4, 5, 6], "terminated", 10)
    state = make_buffer(*finished, make_episode([7, 8, 9], None, 20), alpha=0.5)
    return replay.update_priorities(state, get_all_indices(state), np.arange(2.0, 10))


@pytest.mark.slow
def test_old_indices_refer_to_the_same_steps_until_those_are_evicted(three_episodes):
    index, smaller = get_all_indices(three_episodes), replay.resize(three_episodes, 4)
    assert replay.get(smaller, index).reward.tolist() == [0, 0, 0, 0, 6, 7, 8, 9]
    larger = replay.add(replay.resize(smaller, 8), make_episode([10, 11, 12], "terminated", 23))
    assert replay.get(larger, index).reward.tolist() == [0, 0, 0, 0, 6, 7, 8, 9]
    assert get_rewards(larger) == [[6], [7, 8, 9, 10, 11, 12]]
    assert replay.priorities(larger).tolist() == [6, 7, 8, 9, 9, 9, 9]
    sampled = replay.sample_episodes(larger, small.KEY, 20, 1)
    assert sampled.steps.reward.ravel().tolist() == [7] * 20


def test_old_indices_are_stale_after_a_merge(three_episodes):
    merged = replay.merge([make_buffer(make_episode([1, 2, 3])), three_episodes], 8)
    assert get_rewards(merged) == [[2, 3], [4, 5, 6], [7, 8, 9]]
    assert not replay.get(merged, get_all_indices(three_episodes)).valid.any()


@pytest.mark.slow
def test_old_indices_are_stale_if_steps_are_dropped_from_the_middle_of_a_ring():
    cut = make_buffer(*(make_episode([n, n + 1, n + 2], None, n) for n in (0, 3, 6)))
    merged = replay.merge([replay.resize(cut, 4)] * 2, 8)
    deeper = replay.resize(merged, 8, frame_stack=2)
    assert get_rewards(merged) == [[5, 6, 7, 8]] * 2
    assert get_rewards(deeper) == [[6, 7, 8]] * 2
    assert not replay.get(deeper, get_all_indices(merged)).valid.any()


def test_episodes_are_split_only_if_they_do_not_fit_one_ring(three_episodes):
    spare = replay.resize(three_episodes, 12, num_envs=4)
    assert get_rewards(spare) == [[2, 3], [4, 5, 6], [7, 8, 9]]
    tight = replay.resize(three_episodes, None, num_envs=4)
    assert (replay.capacity(tight), get_rewards(tight)) == (8, [[2, 3], [4, 5], [6], [7], [8, 9]])
    assert [x.complete for x in replay.episodes(tight)] == [False, True, False, True, False]
    assert get_all_rows(tight, n_step=3).truncated.tolist() == [0, 0, 1, 1, 0, 1, 1, 1]


def test_with_evict_episode_steps_are_evicted_with_their_episode(three_episodes):
    assert replay.stats(replay.resize(three_episodes, 4, evict="episode")).steps_stored == 3


def test_the_default_capacity_fits_all_observations():
    short = make_buffer(*(make_episode([n], "terminated", 2 * n) for n in range(4)))
    # The 8 steps have 16 observations, and a ring of 12 has 12 + 12 / 4 + 1 observation slots.
    merged = replay.merge([short, short], min_mean_episode_length=4)
    assert (replay.capacity(merged), int(replay.size(merged))) == (12, 8)


@pytest.mark.slow
def test_frames_that_no_stack_needs_are_not_copied():
    # Each episode keeps two steps, and five earlier frames that would not fit the new ring.
    cut = make_buffer(make_episode(np.arange(8), "terminated"), capacity=2, frame_stack=6)
    single = replay.resize(replay.merge([cut] * 3), 6, frame_stack=None)
    rows = get_all_rows(single)
    assert (rows.obs.tolist(), rows.next_obs.tolist()) == ([6, 7] * 3, [7, 8] * 3)


@pytest.mark.slow
def test_stacks_deeper_than_one_word_of_flags_keep_their_frames():
    chunk = make_episode(np.zeros(40))
    jumps = chunk.replace(obs=chunk.obs + 0.5 * (np.arange(40) % 3 == 0))
    state = make_buffer(jumps, capacity=40, frame_stack=3, continuity="flags", prioritized=False)
    padded = np.append(np.zeros(34), jumps.obs)
    expected = stack_trees([padded[t : t + 35] for t in range(40)])
    assert_same(
        {"obs": get_all_rows(replay.resize(state, 40, frame_stack=35)).obs}, {"obs": expected}
    )


@pytest.mark.slow
def test_episodes_of_every_length_are_copied_intact_from_rings_that_have_wrapped(monkeypatch):
    monkeypatch.undo()  # Restores the default span length. Episodes are shorter and longer.
    lengths = np.random.default_rng(0).permutation(np.arange(1, 50))
    added = jax.tree.map(
        lambda *x: np.concatenate(x), *(make_episode(np.arange(n) + 100.0 * n) for n in lengths)
    )
    extras = np.uint8(added.reward[:, None] % [3, 7, 11]), np.zeros((len(added.reward), 0))
    added, priority = added.replace(extras=extras), np.arange(1.0, 1226)
    empty = replay.init(jax.tree.map(lambda x: x[0], added), 1000, frame_stack=3)
    state = replay.add(empty, added, priority=priority)
    moved = replay.resize(state, 1100)
    assert replay.priorities(moved).tolist() == priority[-1000:].tolist()
    old, new = (
        replay.get(x, replay.index_at(x, np.arange(1000)), n_step=2) for x in (state, moved)
    )
    assert_same(new, old)


def test_an_empty_buffer_can_be_resized_and_merged(three_episodes):
    empty = replay.clear(three_episodes)
    for state in (replay.resize(empty, 8), replay.merge([empty, empty], 8)):
        assert get_rewards(replay.add(state, make_episode([1, 2, 3]))) == [[1, 2, 3]]
    assert replay.stats(replay.resize(empty, 8, num_envs=4)).steps_evicted == 9


def test_counters_and_step_numbers_keep_their_high_bits(three_episodes):
    ring = steps.get_pointers(three_episodes)
    state = three_episodes
    for _ in range(3):
        increments = {"steps_added": np.int32([2**31 - 1])}
        state = steps.with_pointers(
            state, ring._replace(number_high=ring.number_high + 3), increments
        )
    for num_envs in (None, 4):
        new = replay.resize(state, 8, num_envs=num_envs)
        assert replay.stats(new).steps_added == 9 + 3 * (2**31 - 1)
        assert replay.get(new, get_all_indices(state)).valid.tolist() == [num_envs is None] * 8


@pytest.mark.slow
def test_plain_items_keep_their_priorities_and_their_order():
    names = np.arange(10).reshape(2, 5).T
    state = replay.init_items({"name": 0, "small": np.float16(0)}, 8, num_envs=2)
    state = replay.add(state, {"name": names, "small": np.float16(-names)}, priority=names + 1.0)
    fewer = replay.resize(state, 5, num_envs=None)
    assert replay.contents(fewer)["name"].tolist() == [7, 8, 9, 3, 4]
    assert replay.contents(fewer)["small"].tolist() == [-7, -8, -9, -3, -4]
    assert replay.priorities(fewer).tolist() == [8, 9, 10, 4, 5]
    # With enough environments, no ring holds items of two old ones.
    more = replay.resize(state, 12, num_envs=4)
    sequences = replay.get_sequences(more, get_all_indices(more), 2)
    pairs = np.asarray(sequences.steps["name"])[np.asarray(sequences.mask[:, 1])]
    assert pairs.tolist() == [[1, 2], [2, 3], [6, 7], [7, 8]]


def make_sharding(device_count):
    return jax.NamedSharding(
        jax.sharding.Mesh(jax.devices("cpu")[:device_count], ("x",)), jax.P("x")
    )


@pytest.mark.slow
def test_a_buffer_can_be_sharded_resized_and_gathered_again(three_episodes):
    unsharded, sharding = replay.resize(three_episodes, 12, num_envs=4), make_sharding(2)
    sharded = replay.resize(three_episodes, 12, num_envs=4, sharding=sharding)
    with jax.set_mesh(sharding.mesh):
        kept = replay.resize(sharded, 12)
    assert {x.sharding for x in jax.tree.leaves(kept)} == {sharding}
    gathered = replay.resize(kept, 12, sharding=None)
    assert_identical(replay.contents(gathered), replay.contents(unsharded))
    assert_identical(replay.priorities(gathered), replay.priorities(unsharded))
    assert vars(get_stats_ignoring_warnings(gathered)) == vars(
        get_stats_ignoring_warnings(unsharded)
    )

    def read_oldest(state):
        index = replay.index_at(state, np.arange(2))
        return replay.get(state, index).reward, index, replay.metrics(state)["steps_evicted"][None]

    spec = jax.P("x")
    reward, index, evicted = jax.jit(
        jax.shard_map(read_oldest, mesh=sharding.mesh, in_specs=spec, out_specs=spec)
    )(kept)
    assert reward.tolist() == [2, 3, 7, 8] and evicted.tolist() == [1, 0]
    # The second shard's first environment is now the third, so its indices must be stale.
    assert not replay.get(gathered, jax.device_get(index)).valid.any()
    with pytest.raises(ValueError, match="no matching NamedSharding"):
        replay.resize(jax.device_get(kept), 12)


def get_devices(state):
    """Returns the set of `(device, committed)` over the leaves of an unsharded buffer."""
    return {(x.device, x.committed) for x in jax.tree.leaves(state)}


def test_the_result_is_committed_to_the_requested_device(three_episodes):
    device = jax.devices("cpu")[1]
    sharded = replay.resize(three_episodes, 12, num_envs=4, sharding=make_sharding(2))
    with jax.default_device(device):
        by_context = replay.resize(three_episodes, 8)
    results = [
        by_context,
        replay.resize(three_episodes, 8, device=device),
        replay.merge([three_episodes] * 2, 8, device=device),
        replay.resize(sharded, 12, device=device),
    ]
    for result in results:
        assert get_devices(result) == {(device, True)}
        assert get_rewards(result) == [[2, 3], [4, 5, 6], [7, 8, 9]]


def test_without_device_the_result_is_stored_like_the_input(three_episodes):
    assert get_devices(replay.resize(three_episodes, 8)) == {(jax.devices()[0], False)}
    device = jax.devices("cpu")[1]
    empty = jax.device_put(replay.clear(three_episodes), device)
    assert get_devices(replay.resize(empty, 8)) == {(device, True)}


def test_a_result_larger_than_the_device_is_rejected_before_allocation():
    state = replay.init_items(np.zeros(2**20, np.uint8), 1, prioritized=False)
    for build in (replay.resize, lambda state, capacity: replay.merge([state] * 2, capacity)):
        with pytest.raises(ValueError, match=r"TB.*Lower the capacity"):
            build(state, 2**28)


def test_the_memory_check_counts_the_input_buffers_once(three_episodes, monkeypatch):
    required_bytes = 2 * replay.nbytes(three_episodes)
    monkeypatch.setattr("jaxreplay.resizing.target.get_memory_size", lambda device: required_bytes)
    assert replay.capacity(replay.merge([three_episodes] * 2, 8)) == 8
    with pytest.raises(ValueError, match="together with the input buffers"):
        replay.merge([three_episodes] * 2)
    with pytest.raises(ValueError, match="together with the input buffers"):
        replay.resize(three_episodes, 24, num_envs=4, sharding=make_sharding(2))


def test_an_input_larger_than_the_target_device_is_not_transferred(three_episodes, monkeypatch):
    device, limit = jax.devices("cpu")[1], replay.nbytes(three_episodes) - 1
    monkeypatch.setattr(
        "jaxreplay.resizing.target.get_memory_size", lambda x: limit if x == device else 2**30
    )
    device_put, transferred_bytes = jax.device_put, []

    def record_transfer(tree, *args):
        transferred_bytes.append(sum(x.nbytes for x in jax.tree.leaves(tree)))
        return device_put(tree, *args)

    monkeypatch.setattr(jax, "device_put", record_transfer)
    smaller = replay.resize(three_episodes, 4, device=device)
    assert max(transferred_bytes) == replay.nbytes(smaller) <= limit
    assert get_devices(smaller) == {(device, True)}
    assert get_rewards(smaller) == [[6], [7, 8, 9]]


OTHER_EXAMPLE = small.EXAMPLE.replace(action=np.zeros(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: replay.resize(x, 0), "capacity must be an integer"),
        (lambda x: replay.resize(x, 8, num_env=2), "num_env is not an option of init.*num_envs"),
        (lambda x: replay.resize(x, 8, evict="old"), "evict must be 'step' or 'episode'"),
        (lambda x: replay.resize(x, 8, sharding=make_sharding(2)), "does not divide among 2"),
        (lambda x: replay.resize(x, 8, device="abacus"), "device must be a device"),
        (lambda x: replay.resize(x, 8, device="cpu", sharding=make_sharding(1)), "only one of"),
        (lambda x: replay.resize(x, 2**30), "Lower the capacity"),
        (lambda x: jax.jit(replay.resize, static_argnums=1)(x, 8), "resize reads one concrete"),
        (lambda x: replay.merge(x), "must be a list or tuple"),
        (lambda x: replay.merge([]), "states is empty"),
        (lambda x: replay.merge([x, small.EXAMPLE]), r"states\[1\] must be a buffer"),
        (lambda x: replay.merge([x, replay.init_items(0, 8)]), r"states\[1\] holds plain items"),
        (
            lambda x: replay.merge([x, replay.init(OTHER_EXAMPLE, 8)]),
            r"states\[1\] stores action: float32\[2\], but states\[0\] stores action: int32\[\]",
        ),
    ],
)
def test_invalid_arguments_are_rejected(three_episodes, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(three_episodes)


@pytest.mark.slow
def test_no_sequence_of_plain_items_crosses_a_segment_boundary(tmp_path):
    """Neighbours differ by 1, so any other difference within a sequence is a segment boundary."""
    states = [
        replay.add(replay.init_items(0, 6), np.arange(first, first + 4)) for first in (10, 20)
    ]
    state = replay.add(replay.merge(states, 12), np.array([30, 31]))
    state = replay.add(replay.resize(state, 12), np.array([32, 33]))
    replay.save(tmp_path / "items", state)
    state = replay.load(tmp_path / "items", replay.init_items(0, 12))
    sequences = replay.get_sequences(state, replay.index_at(state, np.array([2, 7, 8])), 3)
    assert sequences.steps.tolist() == [[12, 13, 0], [23, 0, 0], [30, 31, 32]]
    full = replay.sample_sequences(state, jax.random.key(0), 64, 3, full=True)
    assert set(full.steps[:, 0].tolist()) == {10, 11, 20, 21, 30, 31}


@pytest.mark.slow
def test_a_sequence_across_episodes_marks_the_start_of_a_cut_episode():
    cut = replay.add(replay.init(small.EXAMPLE, 2), small.make_episode([1, 2, 3]))
    state = replay.merge([cut, cut])
    sequences = replay.get_sequences(state, replay.index_at(state, 0), 4, cross_episodes=True)
    assert sequences.is_first.tolist() == [False, False, True, False]
