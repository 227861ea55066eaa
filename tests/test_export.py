import collections
import io

import gymnasium as gym
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxreplay as replay
from jaxreplay import offline

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

TIME, ENV = np.mgrid[:6, :4]
IMAGES = np.random.default_rng(0).integers(0, 256, (7, 4, 32, 32, 3), np.uint8)
TERMINATED, TRUNCATED = (TIME == 3) & (ENV == 0), (TIME == 5) & (ENV == 1)
MASK = (ENV < 2) | ((ENV == 3) & (TIME >= 4))
# The four rings of 4 steps hold: a cut episode that terminated, and a running one; a cut episode
# that was truncated; nothing; a running episode.
KEPT = [2, 3, 4, 5, 2, 3, 4, 5, 4, 5], [0, 0, 0, 0, 1, 1, 1, 1, 3, 3]
LENGTHS, TIMEOUTS = [2, 2, 4, 2], [3, 7, 9]


def make_obs(time):
    return {"image": IMAGES[time, ENV], "rest": (np.float32(10 * ENV + time), time % 2 == 0)}


CHUNK = replay.Transition(
    obs=make_obs(TIME),
    action=np.int32(100 * ENV + TIME),
    reward={"a": np.float32(TIME), "b": np.float32(np.stack([ENV, ENV / 2], axis=-1))},
    next_obs=make_obs(TIME + 1),
    terminated=TERMINATED,
    truncated=TRUNCATED,
    extras={"cost": np.float32(-TIME), "pair": (np.int32(ENV), np.int32(TIME))},
)
EXAMPLE = jax.tree.map(lambda x: x[0, 0], CHUNK)
EXPECTED = jax.tree.map(lambda x: x[KEPT], CHUNK).replace(truncated=np.isin(range(10), TIMEOUTS))


def assert_same(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), actual, expected)


@pytest.fixture(autouse=True)
def _use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.fixture(scope="module")
def state():
    return replay.add(replay.init(EXAMPLE, 16, num_envs=4, prioritized=False), CHUNK, mask=MASK)


def as_episode_list(steps):
    """Returns the steps as one episode of a buffer, without compiling anything."""
    return [replay.Episode(steps, 0, True)]


def make_episode_list(obs, next_obs, **changes):
    zeros, flags = np.zeros(3, np.float32), np.zeros(3, bool)
    return as_episode_list(
        replay.Transition(obs, zeros, zeros, next_obs, flags, flags).replace(**changes)
    )


def test_arrays_hold_every_step_and_close_running_episodes(state):
    data = offline.to_arrays(state)
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    assert list(data) == [*keys, "extras", "jaxreplay_step_ids"]
    assert np.diff(data.pop("jaxreplay_step_ids")).tolist() == [1, 2, 1, 2, 1, 1, 1, 2, 1]
    assert_same(replay.Transition(*data.values()), EXPECTED)
    assert replay.contents(state).truncated.sum() == 1


@pytest.mark.slow_except("explicit")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_buffer_is_read_and_exported_with_and_without_set_mesh(state, axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    sharded = replay.init(EXAMPLE, 16, num_envs=4, prioritized=False, sharding=sharding)
    add = jax.shard_map(
        lambda state, chunk, mask: replay.add(state, chunk, mask=mask),
        mesh=mesh,
        in_specs=(jax.P("x"), jax.P(None, "x"), jax.P(None, "x")),
        out_specs=jax.P("x"),
    )
    sharded = jax.jit(add)(
        sharded, *jax.device_put((CHUNK, MASK), jax.NamedSharding(mesh, jax.P(None, "x")))
    )
    expected = offline.to_arrays(state), replay.contents(state)
    for context_mesh in (None, mesh):
        with jax.set_mesh(context_mesh):
            assert_same((offline.to_arrays(sharded), replay.contents(sharded)), expected)
            assert [episode.length for episode in replay.episodes(sharded)] == LENGTHS
            assert replay.priorities(sharded).tolist() == [1] * 10
            assert replay.stats(sharded).steps_added == 14
            assert "10 of 16 steps in 4 episodes" in repr(sharded)


def test_a_buffer_on_a_device_outside_the_context_mesh_is_read(state):
    committed = jax.device_put(state, jax.devices("cpu")[3])
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))):
        assert replay.stats(committed).steps_added == 14
        assert "10 of 16 steps in 4 episodes" in repr(committed)
        assert_same(offline.to_arrays(committed), offline.to_arrays(state))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:At . of . timeouts")
@pytest.mark.parametrize(
    "round_trip",
    [
        lambda state: offline.from_arrays(offline.to_arrays(state), prioritized=False),
        lambda state: offline.from_arrays(replay.episodes(state), prioritized=False),
        lambda state: offline.from_arrays(replay.contents(state), prioritized=False),
        lambda state: offline.from_minari(offline.to_minari(state, "x-v0"), prioritized=False),
    ],
    ids=["arrays", "episodes", "contents", "minari"],
)
def test_a_round_trip_keeps_every_step_and_episode(state, round_trip):
    loaded = round_trip(state)
    assert_same(replay.contents(loaded), EXPECTED)
    assert [episode.length for episode in replay.episodes(loaded)] == LENGTHS


def make_rounded_episode(start=1.0, gap=None):
    """Returns 6 steps with rewards of shape `[1]`. Each `obs` is one ulp above the last `next_obs`.

    With `gap`, the two differ by that amount instead.
    """
    values = np.arange(start, start + 7, dtype=np.float32)
    obs = np.nextafter(values[:-1], np.float32(np.inf)) if gap is None else values[:-1] + gap
    is_last = np.arange(6) == 5
    action = np.arange(6, dtype=np.int32)
    return replay.Transition(obs, action, values[1:, None], values[1:], is_last, np.zeros(6, bool))


def make_buffer(steps, **options):
    example = jax.tree.map(lambda x: x[0], steps)
    return replay.add(replay.init(example, 6, prioritized=False, **options), steps)


def export_to_npz(state):
    file = io.BytesIO()
    np.savez(file, **offline.to_arrays(state))
    file.seek(0)
    return np.load(file)


@pytest.mark.parametrize(
    "export", [offline.to_arrays, export_to_npz, replay.episodes, replay.contents]
)
def test_a_round_trip_keeps_an_episode_with_rounding_and_rewards_of_shape_1(export):
    steps = make_rounded_episode()
    loaded = offline.from_arrays(export(make_buffer(steps)), prioritized=False)
    assert_same(replay.contents(loaded), steps)
    assert len(replay.episodes(loaded)) == 1


def test_a_round_trip_keeps_an_episode_that_only_its_flags_delimit():
    steps = make_rounded_episode(gap=0.5)
    data = offline.to_arrays(make_buffer(steps, continuity="flags"))
    assert_same(replay.contents(offline.from_arrays(data, prioritized=False)), steps)


def test_a_minari_round_trip_keeps_rewards_of_shape_1():
    steps = make_rounded_episode(gap=0.0)
    dataset = offline.to_minari(as_episode_list(steps), "x-v0")
    assert dataset[0].rewards.tolist() == [2, 3, 4, 5, 6, 7]
    assert_same(replay.contents(offline.from_minari(dataset, prioritized=False)), steps)


def test_reordered_and_spliced_exports_are_joined_only_where_steps_were_consecutive():
    first, second = (
        offline.to_arrays(as_episode_list(make_rounded_episode(x))) for x in (1.0, 11.0)
    )
    data = {name: np.concatenate([first[name][[2, 0, 1]], second[name][2:5]]) for name in first}
    steps = replay.contents(offline.from_arrays(data, prioritized=False))
    assert steps.truncated.tolist() == [True, False, True, False, False, True]


def test_minari_reads_the_episodes_with_exact_images(state):
    offline.to_minari(state, "space/x-v0", author="someone")
    dataset = minari.load_dataset("space/x-v0")
    assert [len(episode) for episode in dataset] == LENGTHS
    assert dataset.storage.metadata["author"] == {"someone"}
    episode = dataset[2]
    assert_same(episode.observations["image"], IMAGES[2:7, 1])
    assert episode.observations["rest"][0].tolist() == [12, 13, 14, 15, 16]
    assert episode.actions.tolist() == [102, 103, 104, 105]
    assert episode.rewards.tolist() == [3.5, 4.5, 5.5, 6.5]
    assert episode.infos["jaxreplay"]["extras"]["cost"].tolist() == [0, -2, -3, -4, -5]
    assert [(x.terminations[-1], x.truncations[-1]) for x in dataset] == [(1, 0), *[(0, 1)] * 3]
    assert jax.tree.map(lambda x: np.asarray(x[0]), episode.observations) in (
        dataset.observation_space
    )


def test_only_selected_episodes_are_exported(state):
    data = offline.to_arrays(replay.episodes(state)[1::2])
    assert data["actions"].tolist() == [4, 5, 304, 305]
    assert data["timeouts"].tolist() == [False, True, False, True]


def test_minari_episodes_end_at_a_gap_but_not_at_rounding():
    obs, next_obs = np.float32([0, 1.0000001, 5]), np.float32([1, 2, 6])
    dataset = offline.to_minari(make_episode_list(obs, next_obs), "x-v0")
    assert [x.observations.tolist() for x in dataset] == [[0, obs[1], 2], [5, 6]]
    assert [x.truncations.tolist() for x in dataset] == [[False, True], [True]]


def test_minari_episodes_end_at_a_gap_between_tiny_observations():
    obs, next_obs = np.float32([0, 1e-7, 5e-7]), np.float32([1e-7, 2e-7, 6e-7])
    assert [len(x) for x in offline.to_minari(make_episode_list(obs, next_obs), "x-v0")] == [2, 1]


def test_minari_export_converts_unsupported_containers_and_dtypes():
    Pair = collections.namedtuple("Pair", "left right")
    values = np.arange(4).astype(jnp.bfloat16)
    obs, next_obs = (Pair([x, -x], {7: x, 8: None}) for x in (values[:-1], values[1:]))
    float32_values = np.arange(4, dtype=np.float32)
    expected = {"left": (float32_values, -float32_values), "right": {"7": float32_values}}
    assert_same(
        offline.to_minari(make_episode_list(obs, next_obs), "x-v0")[0].observations, expected
    )


@pytest.mark.slow
def test_lists_of_columns_are_loaded_as_pytrees():
    values = np.arange(4, dtype=np.float32)
    obs, next_obs = ([x, -x] for x in (values[:-1], values[1:]))
    episodes = make_episode_list(obs, next_obs, reward=next_obs, truncated=values[1:] == 3)
    loaded = offline.from_arrays(offline.to_arrays(episodes), prioritized=False)
    assert_same(replay.contents(loaded), episodes[0].steps)


def test_an_environment_provides_the_spaces_and_must_match():
    obs = np.zeros((3, 4), np.float32)
    dataset = offline.to_minari(
        make_episode_list(obs, obs, action=np.int32([0, 1, 0])), "x-v0", env="CartPole-v1"
    )
    assert dataset.action_space == gym.spaces.Discrete(2)
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    with pytest.raises(ValueError, match=r"has shapes \(3,\), but the buffer stores \(4,\)"):
        offline.to_minari(make_episode_list(obs, obs), "y-v0", env="Pendulum-v1")
    assert list(minari.list_local_datasets()) == ["x-v0"]


def test_what_cannot_be_exported_is_rejected(state):
    obs = np.zeros(3, np.float32)
    with pytest.raises(TypeError, match=r"plain items.*contents"):
        offline.to_arrays(replay.init_items(0, 1, prioritized=False))
    with pytest.raises(TypeError, match="a list of its episodes, but got Transition"):
        offline.to_arrays(EXPECTED)
    with pytest.raises(ValueError, match="no episodes"):
        offline.to_arrays([])
    with pytest.raises(ValueError, match="no steps"):
        offline.to_minari(replay.clear(state), "x-v0")
    with pytest.raises(ValueError, match="extras has the key 'a/b'"):
        offline.to_minari(make_episode_list(obs, obs, extras={"a/b": obs}), "x-v0")
    with pytest.raises(ValueError, match="needs an action_space"):
        offline.to_minari(make_episode_list(obs, obs, action=None), "x-v0")
    with pytest.raises(ValueError, match=r"shape \(6, 4\).*init and add"):
        offline.from_arrays(CHUNK)


def test_a_failed_export_frees_its_id_and_preserves_other_datasets():
    obs = np.arange(4, dtype=np.float32)
    episodes = make_episode_list(obs[:3], obs[1:])
    with pytest.raises(ValueError, match="parchment"):
        offline.to_minari(episodes, "x-v0", data_format="parchment")
    offline.to_minari(episodes, "x-v0")
    for name, message in (("x-v0", "already exists"), ("y/../x-v0", "Malformed")):
        with pytest.raises(ValueError, match=message):
            offline.to_minari(episodes, name)
    assert minari.load_dataset("x-v0")[0].observations.tolist() == [0, 1, 2, 3]


def test_an_unpickled_array_keeps_its_dtype():
    obs = np.arange(4, dtype=np.dtype("int16", copy=True))  # As after `pickle` or `deepcopy`.
    dataset = offline.to_minari(make_episode_list(obs[:3], obs[1:]), "x-v0")
    assert dataset.observation_space.dtype == np.int16
