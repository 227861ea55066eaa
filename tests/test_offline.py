import gymnasium as gym
import h5py
import jax
import minari
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay import offline
from jaxreplay.offline import loading

# Every order of two end types, one-step episodes of each kind, and an unfinished tail.
EPISODES = [
    (3, "timeout"), (2, "terminal"), (1, "timeout"), (1, "timeout"), (1, "terminal"),
    (4, "both"), (2, "timeout"), (5, "timeout"), (2, "terminal"), (3, None),
]  # fmt: skip


def make_episodes(episodes=EPISODES):
    """Returns a list of steps for each episode. No two steps share a value."""
    return [
        [
            replay.Transition(
                obs=np.array([100.0 * e + t, -1.0]),
                action=100 * e + t,
                reward=e + t / 8,
                next_obs=np.array([100.0 * e + t + 1, -1.0]),
                terminated=t == length - 1 and end in ("terminal", "both"),
                truncated=t == length - 1 and end in ("timeout", "both"),
            )
            for t in range(length)
        ]
        for e, (length, end) in enumerate(episodes)
    ]


def stack_steps(episodes):
    return jax.tree.map(lambda *x: np.stack(x), *(step for steps in episodes for step in steps))


def close_episode(steps):
    *first, last = steps
    return [*first, last if last.terminated else last.replace(truncated=True)]


def as_d4rl(episodes, *omitted_keys):
    steps = stack_steps(episodes)
    data = {
        "observations": steps.obs,
        "actions": steps.action,
        "rewards": steps.reward,
        "next_observations": steps.next_obs,
        "terminals": steps.terminated,
        "timeouts": steps.truncated,
    }
    return {name: x for name, x in data.items() if name not in omitted_keys}


def drop_unknown_next_obs(episodes):
    kept = []
    for *first, last in episodes:
        if last.terminated:
            kept.append([*first, last.replace(next_obs=last.obs)])
        elif first:
            kept.append(close_episode(first))
    return kept


def assert_contents(state, episodes):
    jax.tree.map(np.testing.assert_array_equal, replay.contents(state), stack_steps(episodes))
    assert replay.stats(state).episodes_stored == len(episodes)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(loading, "_CHUNK_BYTES", 350)


def test_arrays_with_next_observations_store_every_row():
    state = offline.from_arrays(as_d4rl(make_episodes()))
    assert_contents(state, [close_episode(steps) for steps in make_episodes()])
    assert replay.capacity(state) == 24


@pytest.mark.slow
def test_a_timed_out_row_without_its_next_observation_only_ends_the_step_before():
    data = as_d4rl(make_episodes(), "next_observations")
    original = jax.tree.map(np.copy, data)
    assert_contents(offline.from_arrays(data), drop_unknown_next_obs(make_episodes()))
    jax.tree.map(np.testing.assert_array_equal, data, original)


@pytest.mark.slow
def test_next_observations_show_the_time_limits_that_no_flag_marks():
    episodes = make_episodes(
        [(length, end and end.replace("both", "terminal")) for length, end in EPISODES]
    )
    assert_contents(
        offline.from_arrays(as_d4rl(episodes, "timeouts")), list(map(close_episode, episodes))
    )


@pytest.mark.slow
def test_shuffled_rows_all_fit_and_keep_their_next_observation():
    data = {name: x[::-1] for name, x in as_d4rl(make_episodes()).items()}
    steps = replay.contents(offline.from_arrays(data))
    np.testing.assert_array_equal(steps.next_obs, data["next_observations"])
    np.testing.assert_array_equal(steps.obs, data["observations"])


def make_unflagged_data(obs, next_obs):
    """Returns 24 rows with the original observations, and no flag set."""
    changes = {"observations": obs, "next_observations": next_obs}
    return as_d4rl(make_episodes([(24, None)])) | changes


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("centre", "spread"), [([1, 1e-5], [0, 1e-6]), ([5e6, 5e6], [0.1, 0.1])])
def test_rows_that_are_only_near_each_other_are_never_joined(centre, spread):
    obs, next_obs = np.random.default_rng(0).normal(centre, spread, (2, 24, 2))
    state = offline.from_arrays(make_unflagged_data(obs, next_obs))
    steps, stats = replay.contents(state), replay.stats(state)
    np.testing.assert_array_equal(steps.obs, obs.astype(np.float32))
    np.testing.assert_array_equal(steps.next_obs, next_obs.astype(np.float32))
    assert steps.truncated.all()
    assert (stats.episodes_stored, stats.suspect_resets) == (24, 0)


def test_steps_added_after_loading_are_still_compared():
    state = offline.from_arrays(make_unflagged_data(np.zeros((24, 2)), np.ones((24, 2))))
    step = make_episodes()[0][0]
    assert replay.stats(replay.add(replay.add(state, step), step)).episodes_interrupted == 1


@pytest.mark.slow
def test_equal_numbers_continue_an_episode_whatever_their_bits():
    values = np.stack([np.arange(25) / 3, np.full(25, np.nan)], axis=1)
    obs, next_obs = values[:-1].astype(np.float32), values[1:] * [1, -1]
    obs[5, 0], next_obs[4, 0] = 0.0, -0.0
    obs[9, 1] = 7
    steps = replay.contents(offline.from_arrays(make_unflagged_data(obs, next_obs)))
    assert np.flatnonzero(steps.truncated).tolist() == [8, 23]


def test_only_flags_end_an_episode_with_continuity_flags():
    state = offline.from_arrays(
        make_unflagged_data(np.zeros((24, 2)), np.ones((24, 2))), continuity="flags"
    )
    assert np.flatnonzero(replay.contents(state).truncated).tolist() == [23]


@pytest.mark.parametrize("byte_order", "<>")
def test_files_with_float_columns_read_like_arrays(byte_order, tmp_path):
    data = as_d4rl(make_episodes())
    data |= {name: data[name][:, None] * 1.0 for name in ("rewards", "terminals", "timeouts")}
    data = {name: x.astype(x.dtype.newbyteorder(byte_order)) for name, x in data.items()}
    np.savez(tmp_path / "data.npz", **data)
    with h5py.File(tmp_path / "data.h5", "w") as hdf5, np.load(tmp_path / "data.npz") as npz:
        hdf5.update(data | {"metadata/algorithm": "SAC"})
        for file in (hdf5, npz):
            assert_contents(
                offline.from_arrays(file), [close_episode(steps) for steps in make_episodes()]
            )


def test_episodes_are_distributed_unsplit_with_their_extras(tmp_path):
    episodes = [[x.replace(extras={"cost": -x.reward}) for x in steps] for steps in make_episodes()]
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["infos/cost"] = stack_steps(episodes).extras["cost"]
        data = as_d4rl(episodes, "next_observations")
        state = offline.from_arrays(data, extras=file["infos"], num_envs=3, prioritized=False)
    actual = sorted((x.steps for x in replay.episodes(state)), key=lambda steps: steps.action[0])
    expected = [stack_steps([steps]) for steps in drop_unknown_next_obs(episodes)]
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert {episode.env for episode in replay.episodes(state)} == {0, 1, 2}


@pytest.mark.slow
def test_an_episode_longer_than_a_ring_is_split_and_keeps_its_episode_steps_and_frames():
    values = np.arange(1.0, 26.0)
    data = make_unflagged_data(values[:-1], values[1:])
    data["terminals"][-1] = True
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    options = {"num_envs": 4, "frame_stack": 2, "prioritized": False, "sharding": sharding}
    state = offline.from_arrays(data, capacity=40, **options)
    assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in jax.tree.leaves(state))
    segments = [(x.length, x.complete) for x in replay.episodes(state)]
    assert segments == [(10, True), (10, False), (4, False)]

    def read_shard(shard):
        return replay.get(shard, replay.index_at(shard, np.arange(20)), n_step=3, gamma=0.5)

    batch = jax.jit(
        jax.shard_map(read_shard, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    )(state)
    batch = jax.tree.map(lambda x: np.asarray(x)[:24], batch)
    time = np.arange(24)
    window_length = np.minimum(3, np.repeat([10, 20, 24], [10, 10, 4]) - time)
    np.testing.assert_array_equal(batch.episode_step, time)
    np.testing.assert_array_equal(batch.obs, np.stack([time, time + 1], axis=1))
    np.testing.assert_array_equal(batch.next_obs[:, 1], time + 1 + window_length)
    np.testing.assert_array_equal(
        batch.discount, np.where(time + window_length == 24, 0, 0.5**window_length)
    )


@pytest.mark.slow
def test_a_buffer_without_spare_slots_stores_every_step():
    data = as_d4rl(make_episodes())
    state = offline.from_arrays(data, capacity=24, num_envs=12, prioritized=False)
    steps = replay.contents(state)
    np.testing.assert_array_equal(
        steps.next_obs[np.argsort(steps.action)], data["next_observations"]
    )
    for episode in replay.episodes(state):
        assert (np.diff(episode.steps.action) == 1).all()
        assert episode.steps.terminated[-1] or episode.steps.truncated[-1]


@pytest.mark.slow
def test_a_run_of_terminals_loads_as_episodes_of_one_step():
    rows = {"observations": np.arange(6.0), "actions": np.zeros(6), "rewards": np.zeros(6)}
    antmaze = rows | {"terminals": [0, 1, 1, 1, 0, 0], "timeouts": [0, 0, 0, 0, 0, 1]}
    actual = replay.episodes(offline.from_arrays(antmaze, prioritized=False))
    assert [x.steps.obs.tolist() for x in actual] == [[0, 1], [2], [3], [4]]
    assert [x.steps.next_obs.tolist() for x in actual] == [[1, 1], [2], [3], [5]]


@pytest.mark.slow
def test_spare_capacity_takes_short_episodes_and_default_capacity_saves_memory():
    data = as_d4rl(make_episodes([(24, "terminal")]))
    tight, spare = offline.from_arrays(data), offline.from_arrays(data, capacity=24)
    assert replay.nbytes(spare) - replay.nbytes(tight) == 23 * 8  # Observations of 8 bytes.
    with pytest.raises(ValueError, match="shorter than min_mean_episode_length=24"):
        offline.from_arrays(as_d4rl(make_episodes()), min_mean_episode_length=24)


def test_next_observations_computed_by_shifting_cause_a_warning():
    data = as_d4rl(make_episodes())
    data["next_observations"] = np.roll(data["observations"], -1, axis=0)
    with pytest.warns(UserWarning, match="At 5 of 5 timeouts"):
        offline.from_arrays(data)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"terminals": None}, {}, "lacks terminals"),
        ({"observations": None}, {}, "lacks observations"),
        ({"terminals": False}, {}, "terminals is a scalar"),
        ({"timeouts": None, "next_observations": None}, {}, "no timeouts, and no next_"),
        ({"timeouts": None}, {"continuity": "flags"}, "no timeouts, and continuity"),
        ({"actions": np.zeros(23)}, {}, r"actions has shape \(23,\), but must have 24 rows"),
        ({"terminals": np.zeros((24, 2))}, {}, "one flag for each step"),
        ({"next_observations": np.zeros((24, 3))}, {}, "next_observations has shapes"),
        ({"rewards": []}, {}, "no rows"),
        (
            {"terminals": np.zeros(24), "timeouts": np.ones(24), "next_observations": None},
            {},
            "Every row of data is timed out",
        ),
        ({"actions": np.full(24, 2**40)}, {}, "does not fit the int32.*x64"),
        ({"rewards": np.full(24, 1e300)}, {}, "does not fit the float32"),
        ({"terminals": np.full(24, np.nan)}, {}, "terminals holds NaN"),
        ({"timeouts": np.full(24, np.nan)}, {}, "timeouts holds NaN"),
        ({}, {"capacity": 23}, "too small for these 24 steps"),
        ({}, {"num_envs": 0}, "num_envs must be an integer"),
        ({}, {"sharding": object()}, "sharding must split one axis"),
    ],
)
def test_bad_arrays_are_rejected(changes, options, message):
    with pytest.raises(ValueError, match=message):
        offline.from_arrays(as_d4rl(make_episodes()) | changes, **options)


def record_dataset(env, step_count, **options):
    """Returns a Minari dataset of `step_count` random steps, and the episodes of `env`."""
    env = minari.DataCollector(env, **options)
    env.action_space.seed(0)
    episodes, ended = [], True
    for _ in range(step_count):
        if ended:
            obs, _ = env.reset(seed=len(episodes))
            episodes.append([])
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        episodes[-1].append(replay.Transition(obs, action, reward, next_obs, terminated, truncated))
        obs, ended = next_obs, terminated or truncated
    env.create_dataset("recorded-v0")
    env.close()
    return minari.load_dataset("recorded-v0"), [close_episode(steps) for steps in episodes]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
class TestMinari:
    @pytest.fixture(autouse=True)
    def _use_temporary_directory(self, monkeypatch, tmp_path):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def test_every_step_is_stored_as_the_environment_returned_it(self):
        dataset, episodes = record_dataset(gym.make("CartPole-v1", max_episode_steps=15), 100)
        assert {steps[-1].terminated for steps in episodes} == {True, False}
        assert_contents(offline.from_minari(dataset), episodes)

    @pytest.mark.slow
    def test_a_filtered_dataset_of_tuples_keeps_its_extras(self):
        dataset, episodes = record_dataset(gym.make("Blackjack-v1"), 30)
        state = offline.from_minari(
            dataset.filter_episodes(lambda episode: episode.id % 2 == 1),
            extras=lambda episode: np.full(len(episode), episode.rewards.sum()),
        )
        expected = [[x.replace(extras=steps[-1].reward) for x in steps] for steps in episodes[1::2]]
        assert_contents(state, expected)

    @pytest.mark.slow
    def test_text_is_rejected_unless_omitted(self):
        env = gym.make("Pendulum-v1", max_episode_steps=4)
        space = gym.spaces.Dict(state=env.observation_space, mission=gym.spaces.Text(9))
        env = gym.wrappers.TransformObservation(env, lambda x: {"state": x, "mission": "up"}, space)
        dataset, episodes = record_dataset(env, 10)
        with pytest.raises(TypeError, match=r"observations\['mission'\].*observations="):
            offline.from_minari(dataset)
        state = offline.from_minari(dataset, observations=lambda x: x.observations["state"])
        expected = stack_steps(episodes).next_obs["state"]
        np.testing.assert_array_equal(replay.contents(state).next_obs, expected)

    def test_flags_inside_an_episode_and_none_at_its_end_lose_no_step(self):
        terminations = [0, 1, 1, 1, 0, 0]
        episode = minari.EpisodeData(0, np.arange(7), [0] * 6, [0] * 6, terminations, [0] * 6, {})
        steps = replay.contents(offline.from_minari([episode]))
        assert steps.obs.tolist() == [0, 1, 2, 3, 4, 5]
        assert steps.truncated.tolist() == [False] * 5 + [True]

    def test_datasets_without_episodes_are_rejected(self):
        with pytest.raises(TypeError, match="load_dataset"):
            offline.from_minari("recorded-v0")
        with pytest.raises(TypeError, match="from_minari"):
            offline.from_arrays([])
        with pytest.raises(ValueError, match="no steps"):
            offline.from_minari([])
