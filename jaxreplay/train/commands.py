"""The commands `train`, `eval` and `inspect`: their flags and their output."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import tyro

import jaxreplay as replay
from jaxreplay import dqn
from jaxreplay.checkpoint import load_with_external_obs
from jaxreplay.train import checkpoints, loop
from jaxreplay.train.errors import UsageError
from jaxreplay.train.evaluation import Evaluator
from jaxreplay.train.metrics import Row
from jaxreplay.train.presets import get_default_settings
from jaxreplay.train.run_directory import RunDirectory
from jaxreplay.train.runs import list_runs
from jaxreplay.train.settings import Count, Settings
from jaxreplay.train.settings_file import from_json
from jaxreplay.train.video import record_video, validate_video_options
from jaxreplay.writing.create import make_abstract_state


@dataclasses.dataclass(frozen=True)
class TrainArguments:
    """Trains a DQN. Give ENV before --help to see its defaults."""

    settings: Annotated[Settings, tyro.conf.arg(name="")]
    out: Path | None = None
    """The output directory, which must be new or empty. By default runs/ENV-1, runs/ENV-2, ..."""
    resume: bool = False
    """Continue from the last checkpoint in --out, with its settings."""
    settings_file: Path | None = None
    """A JSON file, such as another run's settings.json, to take defaults from."""
    storage_directory: Path | None = None
    """With --storage disk: a directory on a fast local disk. By default one in --out."""
    tensorboard: bool = False
    """Also log the metrics for TensorBoard, in --out."""
    devices: int | None = None
    """The number of this process's devices to use. By default all."""
    coordinator: str | None = None
    """HOST:PORT of process 0, for a run over several processes."""
    num_processes: int = 1
    """The number of processes."""
    process_id: int = 0
    """This process's index, from 0."""


@dataclasses.dataclass(frozen=True)
class EvalArguments:
    """Evaluates a run's exported policies."""

    path: tyro.conf.Positional[Path]
    """A run directory, or one policy file."""
    episodes: Count = 20
    """Episodes for each policy."""
    seed: Count = 0
    """Seeds the environments."""
    video: Path | None = None
    """A new .gif or .mp4 file, in which to record one more episode of the first policy."""
    video_steps: Count = 1_000
    """The step limit of that episode."""


@dataclasses.dataclass(frozen=True)
class InspectArguments:
    """Describes the buffers in a run's last checkpoint."""

    path: tyro.conf.Positional[Path]
    """A run directory."""


def run_train(argv: list[str]) -> Iterator[str]:
    """Runs `jaxreplay train`."""
    args, directory = parse_train_arguments(argv)
    _initialize_distributed(args)
    try:
        result = loop.train(
            args.settings,
            directory,
            resume=args.resume,
            devices=args.devices,
            storage_directory=args.storage_directory,
            tensorboard=args.tensorboard,
        )
    except KeyboardInterrupt:
        if directory.settings_file.exists():
            yield f"Stopped. To continue from a checkpoint, add: --resume --out {directory.path}"
        raise
    if jax.process_index() == 0:
        yield from describe_results(args.settings, result.rows)
        yield f"The run is in {directory.path}"
    if result.divergence:
        raise result.divergence


def run_eval(argv: list[str]) -> Iterator[str]:
    """Runs `jaxreplay eval`."""
    args = tyro.cli(EvalArguments, args=argv, prog="jaxreplay eval")
    return describe_policies(args.path, args.episodes, args.seed, args.video, args.video_steps)


def run_inspect(argv: list[str]) -> Iterator[str]:
    """Runs `jaxreplay inspect`."""
    args = tyro.cli(InspectArguments, args=argv, prog="jaxreplay inspect")
    return describe_buffers(RunDirectory(args.path))


def parse_train_arguments(argv: list[str]) -> tuple[TrainArguments, RunDirectory]:
    """Parses twice: once to find the source of the defaults, and again with those defaults."""

    def parse_flags(argv: list[str], defaults: Settings) -> TrainArguments:
        return tyro.cli(
            TrainArguments, args=argv, default=TrainArguments(defaults), prog="jaxreplay train"
        )

    argv = _merge_repeated_flags(argv)
    first = parse_flags([arg for arg in argv if arg not in ("-h", "--help")], Settings(""))
    env = first.settings.env
    directory = (
        RunDirectory(first.out) if first.out else RunDirectory.find_default(env, first.resume)
    )
    if first.settings_file:
        defaults = from_json(first.settings_file.read_bytes(), first.settings_file, env)
    else:
        defaults = directory.read_settings() if first.resume else get_default_settings(env)
    args = parse_flags(argv, defaults)
    if not args.settings.env:
        raise UsageError("Name an environment, as in: jaxreplay train CartPole-v1")
    if not first.out:
        directory = RunDirectory.find_default(args.settings.env, first.resume)
    return args, directory


def _merge_repeated_flags(argv: list[str]) -> list[str]:
    """Joins all values of `--sweep`, and of `--env-args`. tyro would keep only the last flag's."""
    parser = argparse.ArgumentParser("jaxreplay train", add_help=False, allow_abbrev=False)
    parser.add_argument("--sweep", action="append")
    parser.add_argument("--env-args", "--env_args", action="extend", nargs="*")
    repeated, merged = parser.parse_known_args(argv)
    if repeated.sweep is not None:
        merged += ["--sweep", " ".join(repeated.sweep)]
    if repeated.env_args is not None:
        merged += ["--env-args", *repeated.env_args]
    return merged


def _initialize_distributed(args: TrainArguments) -> None:
    if (args.coordinator, args.num_processes, args.process_id) == (None, 1, 0):
        return
    if not (args.coordinator and args.out and 0 <= args.process_id < args.num_processes):
        raise UsageError(
            "A multi-process run needs --coordinator HOST:PORT, --num-processes N, a distinct "
            "--process-id from 0 to N - 1, and an --out that all processes share."
        )
    jax.distributed.initialize(
        args.coordinator,
        args.num_processes,
        args.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,  # By default it listens on every interface.
    )


def describe_results(settings: Settings, rows: list[Row]) -> Iterator[str]:
    """Yields each run's last and best evaluation return."""
    for run in list_runs(settings):
        if run_rows := list(filter(run.matches_row, rows)):
            returns = [float(row["eval_return"]) for row in run_rows]
            yield (
                f"{run.name}: evaluation return {returns[-1]:.1f} at step "
                f"{float(run_rows[-1]['step']):,.0f} (best {np.fmax.reduce(returns):.1f})"
            )


def describe_policies(
    path: Path, episodes: int, seed: int, video: Path | None, video_steps: int
) -> Iterator[str]:
    """Evaluates a policy file, or each one in a run directory, and yields the returns."""
    directory = RunDirectory(path)
    files = [directory.path] if directory.path.is_file() else directory.list_policy_files()
    if not files:
        raise UsageError(
            f"{path} is neither a policy file nor a run with one. A run exports its policies at "
            "every checkpoint."
        )
    if episodes < 1 or not 0 <= seed < 2**31:
        raise UsageError("--episodes must be at least 1, and --seed between 0 and 2**31 - 1.")
    if video:
        validate_video_options(video, video_steps)
    evaluators: dict[str, Evaluator] = {}
    with contextlib.ExitStack() as stack:
        for file in files:
            try:
                policy = dqn.load_policy(file)
            except ValueError as error:
                raise UsageError(str(error)) from error
            if not policy.notes:
                raise UsageError(f"{file} names no environment: it is not from jaxreplay train.")
            settings = dataclasses.replace(from_json(policy.notes, file), eval_episodes=episodes)
            if policy.notes not in evaluators:
                evaluators[policy.notes] = stack.enter_context(
                    contextlib.closing(Evaluator(settings))
                )
            returns = evaluators[policy.notes](policy, seed, 0)
            yield (
                f"{settings.env} {file.stem}: mean return {returns.mean():.2f} over {episodes} "
                f"episodes (std {returns.std():.2f}, min {returns.min():g}, max {returns.max():g})"
            )
            if video and file == files[0]:
                frame_count = record_video(settings, policy, seed, video, video_steps)
                yield f"{video} has {frame_count:,} frames"


def describe_buffers(directory: RunDirectory) -> Iterator[str]:
    """Yields the size, bytes, episodes and priorities of each run's last saved buffer."""
    runs, step = (
        list_runs(directory.read_settings()),
        checkpoints.find_latest_step(directory.checkpoints),
    )
    if not step:
        raise UsageError(f"{directory.path} has no checkpoint yet: see --checkpoint-every.")
    # The observations are not needed, and may not fit in memory.
    buffers = checkpoints.load_buffer(
        directory.checkpoints, step, lambda x: load_with_external_obs(x, None, None)
    )
    full_config = dataclasses.replace(buffers.config, external_obs=False)
    for i, run in enumerate(runs):
        buffer = jax.tree.map(lambda x, i=i: x[i], buffers) if len(runs) > 1 else buffers
        stats = replay.stats(buffer)
        low, median, p99, high = np.quantile(replay.priorities(buffer), [0, 0.5, 0.99, 1])
        yield (
            f"{run.name}, at step {step:,}\n"
            f"  size        {stats.steps_stored:,} of {replay.capacity(buffer):,} steps; "
            f"{stats.steps_evicted:,} evicted\n"
            f"  bytes       {replay.nbytes(make_abstract_state(full_config)):,}\n"
            f"  episodes    {stats.episodes_stored:,} stored, "
            f"{stats.steps_stored / stats.episodes_stored:.1f} steps each; "
            f"{stats.episodes_added:,} added, {stats.episodes_interrupted:,} interrupted\n"
            f"  priorities  min {low:.3g}, median {median:.3g}, 99% {p99:.3g}, max {high:.3g}; "
            f"{stats.priorities_stale:,} stale, {stats.priorities_rejected:,} rejected"
        )
