"""Complete runs: sweeps, interruptions, resumes, `eval` and `inspect`."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay import dqn
from tests.train.rollouts import SMALL_RUN_FLAGS, read_metrics

pytest.importorskip("gymnax")
from jaxreplay.train import GymnaxAdapter, checkpoints, cli, commands, drivers, layout, loop, runs
from jaxreplay.train.settings import SWEEPABLE

SINGLE = (
    f"train CartPole-v1 {SMALL_RUN_FLAGS} --steps 1024 --checkpoint-every 512 --devices 1 --noisy"
)
SWEEP = f"{SINGLE} --seeds 2 --sweep alpha=0,0.75 --sweep n-step=2"
# jaxreplay 0.1.0 wrote it on one device: 128 steps of CartPole, evaluated at 64 and at 128.
RUN_1 = Path(__file__).parent.parent / "data" / "run_1"
# The same in format 2, with a GRU and `--sweep alpha=0,0.75`.
RUN_2 = RUN_1.with_name("run_2")


@pytest.fixture(scope="module", autouse=True)
def _reuse_compiled_programs():
    """Shares drivers and evaluators among the commands. For gymnax, neither has any state."""
    cache = {}

    def memoize_factory(factory):
        def get_instance(settings, *args):
            key = (factory, dataclasses.replace(settings, steps=0))
            if key not in cache:
                cache[key] = factory(settings, *args)
            return cache[key]

        return get_instance

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "make_driver", memoize_factory(loop.make_driver))
        patch.setattr(loop, "Evaluator", memoize_factory(loop.Evaluator))
        yield


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    cli.main([*SWEEP.split(), "--out", str(directory)])
    return directory


def test_run_writes_metrics_plot_policies_and_one_checkpoint(finished_run):
    assert [(row["seed"], row["alpha"], row["step"]) for row in read_metrics(finished_run)] == [
        (seed, alpha, str(step))
        for step in (256, 512, 768, 1024)
        for alpha in ("0.0", "0.75")
        for seed in "01"
    ]
    assert read_metrics(finished_run)[-1]["updates"] == str((1024 - 64) // 16)
    assert (finished_run / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(finished_run.glob("policies/*"))) == 4
    assert [path.name for path in finished_run.glob("checkpoints/*")] == ["1024"]


@pytest.mark.slow
def test_sweep_member_matches_a_single_run(finished_run, run_command):
    run_command(f"{SINGLE} --seed 1 --alpha 0.75 --n-step 2 --steps 256 --out alone")
    (alone,), (_, other_alpha, other_seed, same) = (
        read_metrics("alone"),
        read_metrics(finished_run)[:4],
    )
    assert alone["train_return"] == same["train_return"] != other_seed["train_return"]
    np.testing.assert_allclose(float(alone["loss"]), float(same["loss"]), rtol=1e-5)
    assert same["loss"] != other_alpha["loss"]


def test_a_run_stopped_while_saving_resumes_to_the_same_metrics(
    finished_run, run_command, monkeypatch, capsys
):
    def save_buffer_only(root, step, state, save=checkpoints.save_checkpoint):
        if step == 512:
            return save(root, step, state)
        replay.save(checkpoints.get_buffer_path(root, step), state.buffer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(checkpoints, "save_checkpoint", save_buffer_only)
        run_command(SWEEP)
    assert "--resume" in capsys.readouterr().out
    with open("runs/CartPole-v1-1/metrics.csv", "a") as file:
        file.write("0,0.0,12")
    run_command("train CartPole-v1 --resume --devices 1")
    assert read_metrics("runs/CartPole-v1-1") == read_metrics(finished_run)


def test_resuming_a_finished_run_changes_nothing(finished_run, run_command):
    shutil.copytree(finished_run, "a")
    assert "at step 1,024" in run_command(f"{SWEEP} --resume --out a")
    assert read_metrics("a") == read_metrics(finished_run)


@pytest.mark.slow
def test_eval_needs_only_the_policy(finished_run, run_command):
    Path("a/policies").mkdir(parents=True)
    shutil.copy(finished_run / "policies/seed=1,alpha=0.75,n_step=2.msgpack", "a/policies")
    (line,) = run_command("eval a --episodes 12").splitlines()
    assert "over 12 episodes" in line and line in run_command(f"eval {finished_run} --episodes 12")


def test_inspect_describes_each_buffer(finished_run, run_command):
    text = run_command(f"inspect {finished_run}")
    assert text.count("256 of 256 steps; 768 evicted") == 4
    assert all(text.count(word) == 4 for word in ("bytes", "episodes", " 0 interrupted", "median"))


def test_corrupt_checkpoint_is_reported_and_kept(finished_run, run_expecting_error):
    shutil.copytree(finished_run, "a")
    shutil.rmtree("a/checkpoints/1024/learner")
    Path("a/checkpoints/1024/learner").mkdir()
    assert "is corrupt" in run_expecting_error(f"{SWEEP} --resume --out a")
    assert Path("a/checkpoints/1024/buffer").exists()


@pytest.fixture
def format_1_run(run_command):
    """Returns a copy of `RUN_1`, at a path with dots, brackets and a backslash."""
    Path("sibling").mkdir()
    return shutil.copytree(RUN_1, Path("sibling/../h=[4]\\1"))


def read_files(directory):
    found = (x for x in directory.rglob("*") if x.is_file() and x.name != ".lock")
    return {x.relative_to(directory): x.read_bytes() for x in found}


def assert_same_policies(directory, other):
    for path in (other / "policies").iterdir():
        actual, expected = (
            dqn.load_policy(x).params for x in (directory / "policies" / path.name, path)
        )
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.slow
def test_format_1_run_resumes_and_keeps_user_files(format_1_run, run_command):
    """The numbers are those that jaxreplay 0.1.0 printed for the same commands."""
    assert "mean return 9.40 over 20 episodes" in run_command(f"eval {format_1_run}")
    assert "5 stored, 12.8 steps each; 8 added" in run_command(f"inspect {format_1_run}")
    replace_text(format_1_run / "metrics.csv", "seconds\n", "seconds,note\n")
    replace_text(format_1_run / "metrics.csv", "3.73\n0", "3.73,user data\n0")
    user_files = [
        format_1_run / "checkpoints/128/notes.txt",
        format_1_run / "checkpoints/2024/results.csv",
    ]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    assert "at step 192" in run_command(
        f"train CartPole-v1 --resume --out {format_1_run} --steps 192 --devices 1"
    )
    assert [(row["step"], row["note"], row["updates"]) for row in read_metrics(format_1_run)] == [
        ("64", "user data", "2"),
        ("128", None, "6"),
        ("192", "", "10"),
    ]
    assert [list(path.parent.iterdir()) for path in user_files] == [[path] for path in user_files]
    assert "at step 192" in run_command(f"inspect {format_1_run}")


@pytest.mark.slow
def test_format_2_run_is_evaluated_and_resumed(run_command):
    """The expected values were printed by the version that wrote the directory."""
    shutil.copytree(RUN_2, "a")
    first, second = run_command("eval a").splitlines()
    assert "alpha=0.0: mean return 10.40" in first and "alpha=0.75: mean return 13.85" in second
    assert run_command("inspect a").count("7 stored, 9.1 steps each; 10 added") == 2
    shutil.rmtree("a/policies")
    run_command("train CartPole-v1 --resume --out a --devices 1")
    assert_same_policies(Path("a"), RUN_2)
    run_command("train CartPole-v1 --resume --out a --steps 192 --devices 1")
    assert read_metrics("a")[:4] == read_metrics(RUN_2)
    assert [(row["alpha"], row["step"], row["updates"]) for row in read_metrics("a")[4:]] == [
        ("0.0", "192", "10"),
        ("0.75", "192", "10"),
    ]


@pytest.mark.slow
def test_resuming_exports_the_checkpoint_s_policy_if_a_kill_prevented_that(
    format_1_run, run_command
):
    shutil.rmtree(format_1_run / "policies")
    run_command(f"train CartPole-v1 --resume --out {format_1_run} --devices 1")
    assert_same_policies(format_1_run, RUN_1)


def test_run_without_its_checkpoint_is_not_restarted(format_1_run, run_expecting_error):
    shutil.rmtree(format_1_run / "checkpoints")
    before = read_files(format_1_run)
    assert "checkpoint is missing" in run_expecting_error(
        f"train CartPole-v1 --resume --out {format_1_run} --steps 192"
    )
    assert read_files(format_1_run) == before


def test_rows_of_a_missing_checkpoint_are_not_dropped(format_1_run, run_expecting_error):
    replace_text(format_1_run / "settings.json", '"steps": 128', '"steps": 256')
    replace_text(
        format_1_run / "settings.json", '"checkpoint_every": 50000', '"checkpoint_every": 64'
    )
    replace_text(format_1_run / "metrics.csv", "0,64,", "0,256,")
    before = read_files(format_1_run)
    assert "later checkpoints are missing" in run_expecting_error(
        f"train CartPole-v1 --resume --out {format_1_run}"
    )
    assert read_files(format_1_run) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "changed", "message"),
    [
        ('"num_atoms": 3', '"num_atoms": 5', "is needed"),
        ('"noisy": false', '"noisy": true', "lacks the array"),
        ('"dueling": true', '"dueling": false', "has an unexpected array"),
    ],
)
def test_changed_settings_are_not_reported_as_corruption(
    format_1_run, run_expecting_error, saved, changed, message
):
    replace_text(format_1_run / "settings.json", saved, changed)
    before = read_files(format_1_run)
    line = run_expecting_error(
        f"train CartPole-v1 --resume --out {format_1_run} --steps 192 --devices 1"
    )
    assert "does not fit the run's settings.json" in line and "corrupt" not in line
    assert message in line
    assert read_files(format_1_run) == before


def inject_nan(monkeypatch, part, run_indices, at_step):
    """Sets the loss or the parameters of some of four runs to NaN, once, at a given step."""

    def set_nan(x):
        return jax.device_put(np.where(is_target, np.nan, np.asarray(x).T).T, x.sharding)

    def advance_with_nan(self, state, start, limit, advance=drivers.CompiledDriver.advance):
        state, stop = advance(self, state, start, limit)
        shared, agent = state.shared, state.shared.agent
        if 4 * stop != at_step:
            return state, stop
        if part == "loss":
            return state.replace(shared=shared.replace(loss_sum=set_nan(shared.loss_sum))), stop
        agent = agent.replace(params=jax.tree.map(set_nan, agent.params))
        return state.replace(shared=shared.replace(agent=agent)), stop

    is_target = np.isin(np.arange(4), run_indices)
    monkeypatch.setattr(drivers.CompiledDriver, "advance", advance_with_nan)


@pytest.mark.slow_except("loss")
@pytest.mark.parametrize("part", ["loss", "network"])
def test_other_runs_finish_when_one_diverges(finished_run, part, run_command, monkeypatch, capsys):
    name, policies = "seed=0,alpha=0.75,n_step=2", {}

    def save_policy(path, policy, save_policy=dqn.save_policy, **options):
        policies.setdefault(path.stem, []).append(policy)
        save_policy(path, policy, **options)

    monkeypatch.setattr(dqn, "save_policy", save_policy)
    inject_nan(monkeypatch, part, [2], at_step=768)
    for flags, step in (("", "768"), ("--resume", "1,024")):
        with pytest.raises(SystemExit, match="2"):
            run_command(f"{SWEEP} --out a {flags}")
        out, err = capsys.readouterr()
        assert "1 of 4 runs diverged" in err and f"{name} is not finite at step {step}" in err
        assert f"{name}: evaluation return nan at step 1,024" in out and "best nan" not in out
    actual, expected = read_metrics("a"), read_metrics(finished_run)
    different = [i for i, (a, b) in enumerate(zip(actual, expected, strict=True)) if a != b]
    assert different == [10, 14] and {actual[i]["eval_return"] for i in different} == {"nan"}
    # Exported at step 512 only. The others also at step 1024, and again by the resume.
    assert len(policies.pop(name)) == 1 and [len(x) for x in policies.values()] == [3, 3, 3]


def test_nothing_is_replaced_when_all_runs_diverge(finished_run, run_command, monkeypatch, capsys):
    inject_nan(monkeypatch, "network", range(4), at_step=1028)
    directory = shutil.copytree(finished_run, Path("a"))
    with pytest.raises(SystemExit, match="2"):
        run_command(f"{SWEEP} --resume --out a --steps 1028")
    assert "4 of 4 runs diverged: the network of seed=0" in capsys.readouterr().err
    assert read_files(directory / "checkpoints") == read_files(finished_run / "checkpoints")
    assert read_metrics(directory) == read_metrics(finished_run)
    assert_same_policies(directory, finished_run)


def test_unreadable_metrics_do_not_stop_training(finished_run, run_command, monkeypatch, capsys):
    def save(root, step, state, save=checkpoints.save_checkpoint):
        save(root, step, state)
        if step == 512:
            Path("a/metrics.csv").write_text("seed,step\n", "utf-16")

    monkeypatch.setattr(checkpoints, "save_checkpoint", save)
    cli.main(f"{SWEEP} --out a".split())
    out, err = capsys.readouterr()
    assert out.count("at step 1,024") == 4 and err.count("Cannot update metrics.csv") == 1
    assert_same_policies(Path("a"), finished_run)
    Path("a/metrics.csv").unlink()
    run_command(f"{SWEEP} --out a --resume")
    assert read_metrics("a") == read_metrics(finished_run)


def test_discontinuous_observations_are_reported_once(run_command, monkeypatch, capsys):
    def step(self, *args, step=GymnaxAdapter.step):
        state, transition = step(self, *args)
        return state, transition.replace(next_obs=transition.next_obs / 100)

    monkeypatch.setattr(GymnaxAdapter, "step", step)
    cli.main(f"{SINGLE} --steps 512 --no-prioritized --no-noisy --num-atoms 1 --out a".split())
    assert capsys.readouterr().err.count("steps were interrupted") == 1


@pytest.mark.slow
def test_every_sweepable_setting_can_be_traced():
    flags = [f"--sweep={name}=1" for name in SWEEPABLE]
    settings = commands.parse_train_arguments(["CartPole-v1", *flags])[0].settings
    driver = drivers.make_driver(settings, runs.list_runs(settings), layout.Layout(1, 1))
    state = driver.describe_state()
    after = driver.run_loop.eval_shape(state, np.int32(0), np.int32(1))
    assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state)
