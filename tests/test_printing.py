import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import EXAMPLE, KEY, make_buffer, make_episode


def test_state_prints_its_size_and_leaves_but_no_array():
    steps = make_episode([1, 2, 777]).replace(terminated=np.array([False, True, False]))
    text = repr(make_buffer(steps, frame_stack=4))
    assert text.startswith("Replay buffer: 3 of 8 steps in 2 episodes, ")
    assert ["frame_stack", "4"] in map(str.split, text.splitlines())
    assert ["action", "int32[]"] in map(str.split, text.splitlines())
    assert "777" not in text


@pytest.mark.slow
def test_vmapped_traced_abstract_and_donated_states_print():
    vmapped = jax.vmap(lambda mask: replay.add(make_buffer(), make_episode([1]), mask=mask))(
        np.arange(2)
    )
    assert repr(vmapped).startswith("2 replay buffers: 0 to 1 of 8 steps")
    printed, donated = [], make_buffer()
    jax.jit(lambda state: printed.append(repr(state)))(donated)
    assert "capacity 8 steps, traced" in printed[0]
    assert "capacity 8 steps" in repr(jax.eval_shape(make_buffer))
    replay.end_episodes(donated, donate=True)
    assert "donated" in repr(donated)


def test_results_print_shapes():
    state = make_buffer(make_episode([1, 2, 777]))
    assert ["reward", "float32[64]"] in map(
        str.split, repr(replay.sample(state, KEY, 64)).splitlines()
    )
    episodes = replay.episodes(state)
    assert repr(episodes).startswith("1 episode of 3 to 3 steps")
    assert "777" not in repr(episodes[0])


def test_field_names_are_escaped_in_html():
    state = replay.init(EXAMPLE.replace(extras={"<script>": 0}), 4)
    for record in (state, replay.sample(state, KEY, 1), replay.episodes(state)):
        assert "<script>" not in record._repr_html_()
        assert "&lt;script&gt;" in record._repr_html_()
