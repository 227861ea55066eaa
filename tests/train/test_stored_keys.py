"""Field names are keys in a run directory, so renaming one makes existing runs unreadable."""

import dataclasses
import json
from pathlib import Path

import pytest

pytest.importorskip("gymnax")
from jaxreplay.dqn import AgentState
from jaxreplay.train import GymnaxState
from jaxreplay.train.learner import Actors, RunState, Shared, View
from jaxreplay.train.settings import Settings

# The arrays in `checkpoints/STEP/learner` are named by paths such as `shared.agent.steps`.
CHECKPOINT_KEYS = {
    RunState: "shared actors buffer",
    Shared: "seed swept agent loss_sum loss_count logged",
    Actors: "view carry env running_return return_sum return_count",
    View: "obs is_first",
    AgentState: "params target_params opt_state carry steps updates sampled_steps",
    GymnaxState: "obs is_first inner last_action",
}


def get_field_names(cls):
    return {field.name for field in dataclasses.fields(cls)}


@pytest.mark.parametrize("cls", CHECKPOINT_KEYS, ids=lambda cls: cls.__name__)
def test_checkpoint_keys_are_unchanged(cls):
    assert get_field_names(cls) == set(CHECKPOINT_KEYS[cls].split())


def test_settings_keys_extend_those_of_format_2():
    stored = json.loads((Path(__file__).parents[1] / "data/run_2/settings.json").read_bytes())
    assert get_field_names(Settings) == stored.keys() - {"version"} | {"compute_dtype"}
