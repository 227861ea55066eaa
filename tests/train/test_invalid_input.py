"""Invalid input gets a one-line error, and changes no file."""

import json
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

pytest.importorskip("gymnax")
from jaxreplay.train.commands import parse_train_arguments
from jaxreplay.train.drivers import CompiledDriver
from jaxreplay.train.errors import DivergenceError
from jaxreplay.train.presets import get_default_settings
from jaxreplay.train.run_directory import RunDirectory
from jaxreplay.train.runs import list_runs


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fly", "no command 'fly'"),
        ("train", "Name an environment"),
        ("train Cartpole-v1", "Did you mean CartPole-v1?"),
        ("train gymnasium:Nowhere-v0", "cannot make 'Nowhere-v0'"),
        ("train ALE/Ponk-v5", "Did you mean ALE/Pong-v5?"),
        ("train Pendulum-v1", "continuous actions"),
        ("train gymnasium:Pendulum-v1", "continuous actions"),
        ("train CartPole-v1 --gamma 1.5", "--gamma must be between 0 and 1"),
        ("train CartPole-v1 --alpha nan", "--alpha must be between"),
        ("train CartPole-v1 --capacity 0", "--capacity must be between"),
        ("train CartPole-v1 --seeds 0", "--seeds must be between"),
        ("train ALE/Pong-v5 --capacity 4e8", "bytes"),
        ("train CartPole-v1 --capacity 1e8 --seeds 1e4", "bytes"),
        ("train CartPole-v1 --batch-size 1e9 --hidden 4096", "Lower --batch-size"),
        ("train CartPole-v1 --out file:///run", "is a URL"),
        ("train CartPole-v1 --v-max -1", "v_min < v_max"),
        ("train CartPole-v1 --obs-scale 1 2", "4 elements"),
        ("train CartPole-v1 --encoder minatar --hidden 8", "MinAtarCNN takes"),
        ("train CartPole-v1 --life-loss", "ALE/ games only"),
        ("train CartPole-v1 --sweep capacity=1,2", "The names are"),
        ("train CartPole-v1 --sweep gamma=0.5,2", "--gamma must be between"),
        ("train CartPole-v1 --sweep gamma=0.5,2 --sweep tau=1", "--gamma must be between"),
        ("train CartPole-v1 --sweep n-step=1 --sweep n_step=2", "names n_step twice"),
        ("train CartPole-v1 --seeds 1e5 --sweep tau=0.5,1", "200,000 runs"),
        ("train CartPole-v1 --devices 99", "--devices must be between"),
        ("train CartPole-v1 --num-processes 2", "--coordinator"),
        ("train CartPole-v1 --resume", "holds no run"),
        ("train CartPole-v1 --settings-file none.json", "none.json"),
        ("eval nowhere", "neither a policy file nor a run"),
        ("inspect nowhere", "holds no run"),
    ],
)
def test_invalid_command_is_rejected_and_writes_nothing(command, message, run_expecting_error):
    assert message in run_expecting_error(command)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("CartPole-v1", "gymnax", "train"),
        ("gymnasium:CartPole-v1", "gymnasium", "gymnasium"),
        ("ALE/Pong-v5", "ale_py", "atari"),
    ],
)
def test_a_missing_extra_is_named(env, module, extra, run_expecting_error, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'jaxreplay[{extra}]'" in run_expecting_error(f"train {env}")


def test_failed_allocation_is_reported_and_leaves_no_directory(run_expecting_error, monkeypatch):
    def init(self, init=CompiledDriver.init):
        if not Path("runs").exists():  # Still inside `eval_shape`.
            return init(self)
        return jnp.zeros(2**50, bool).block_until_ready()

    monkeypatch.setattr(CompiledDriver, "init", init)
    assert "not enough memory" in run_expecting_error("train CartPole-v1")
    assert not list(Path().iterdir())


def test_run_that_diverges_before_its_first_result_keeps_its_directory(tmp_path):
    directory, settings = RunDirectory(tmp_path / "a"), get_default_settings("CartPole-v1")
    with pytest.raises(DivergenceError), directory.acquire_lock(settings, resume=False):
        raise DivergenceError
    assert directory.read_settings() == settings


def test_nonempty_directory_is_rejected_and_unchanged(run_expecting_error):
    Path("a").mkdir()
    Path("a/notes.txt").write_text("user data")
    assert "already in use" in run_expecting_error("train CartPole-v1 --out a")
    assert [path.name for path in Path("a").iterdir()] == ["notes.txt"]


def test_a_run_is_neither_shared_nor_resumed_with_other_settings(run_expecting_error):
    directory, settings = RunDirectory(Path("a")), get_default_settings("CartPole-v1")
    with directory.acquire_lock(settings, resume=False):
        assert "running command" in run_expecting_error("train CartPole-v1 --out a --resume")
    assert "add --resume" in run_expecting_error("train CartPole-v1 --out a")
    assert "--gamma 0.99, not 0.9" in run_expecting_error(
        "train CartPole-v1 --out a --resume --gamma 0.9"
    )
    assert "--steps 100000, not 10" in run_expecting_error(
        "train CartPole-v1 --out a --resume --steps 10"
    )
    assert "of CartPole-v1, not of Acrobot-v1" in run_expecting_error(
        "train Acrobot-v1 --out a --resume"
    )
    assert "no checkpoint yet" in run_expecting_error("inspect a")
    assert directory.read_settings() == settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_settings_file_which_overrides_the_defaults(encoding, tmp_path):
    path = tmp_path / "custom.json"
    path.write_text(
        '{\n"capacity": 1e3, "hidden": [8], "tau": 1, "seed": 3}', encoding, newline="\r\n"
    )
    s = parse_train_arguments(
        ["CartPole-v1", "--settings-file", str(path), "--seed", "4", "--steps", "1e6"]
    )[0].settings
    assert (s.capacity, s.hidden, s.seed, s.steps, s.v_max) == (1000, (8,), 4, 10**6, 100)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gama": 0.9}, "Did you mean gamma?"),
        ({"dueling": "no"}, "gives dueling the value 'no'"),
        ({"steps": 1.5}, "gives steps"),
        ({"version": 4}, "Upgrade"),
        ([], "JSON object"),
    ],
)
def test_invalid_settings_file_is_rejected(fields, message, run_expecting_error):
    Path("custom.json").write_text(json.dumps(fields))
    assert message in run_expecting_error("train CartPole-v1 --settings-file custom.json")


def test_format_1_settings_do_not_get_newer_defaults(tmp_path):
    (path := tmp_path / "old.json").write_text('{"version": 1, "env": "Breakout-MinAtar"}')
    s = parse_train_arguments(["--settings-file", str(path)])[0].settings
    assert not (s.pooled or s.munchausen or s.layer_norm or s.action_mask)
    path.write_text('{"version": 1, "env": "ALE/Pong-v5"}')
    assert parse_train_arguments(["--settings-file", str(path)])[0].settings.eval_epsilon == 0


def test_repeated_flags_accumulate_and_override_the_settings_file(tmp_path):
    (path := tmp_path / "settings.json").write_text('{"sweep": "tau=1", "env_args": ["z=0"]}')
    command = "--sweep alpha=0,1 CartPole-v1 --env-args a=1 b=2 --sweep=n-step=2,4 --env-args c=3"
    settings = parse_train_arguments([*command.split(), "--settings-file", str(path)])[0].settings
    assert settings.env_args == ("a=1", "b=2", "c=3")
    assert [run.name for run in list_runs(settings)] == [
        f"seed=0,alpha={alpha},n_step={n_step}" for alpha in (0.0, 1.0) for n_step in (2, 4)
    ]


def test_help_shows_the_defaults_of_the_environment(run_command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("train Breakout-MinAtar --help")
    assert "(default: minatar)" in capsys.readouterr().out
