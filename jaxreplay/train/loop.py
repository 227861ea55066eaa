"""The training loop, which pauses to evaluate, to check for divergence and to save checkpoints."""

import contextlib
import math
import re
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

import jaxreplay as replay
from jaxreplay import dqn
from jaxreplay.inspection import statistics
from jaxreplay.train import checkpoints, metrics
from jaxreplay.train.drivers import Driver, make_driver
from jaxreplay.train.errors import DivergenceError, UsageError
from jaxreplay.train.evaluation import Evaluator
from jaxreplay.train.layout import Layout
from jaxreplay.train.learner import RunState
from jaxreplay.train.metrics import Row
from jaxreplay.train.run_directory import RunDirectory
from jaxreplay.train.runs import list_runs
from jaxreplay.train.settings import Settings, validate_settings
from jaxreplay.train.settings_file import to_json
from jaxreplay.types import PyTree


class TrainingResult(NamedTuple):
    """The outcome of a command in which at least one run finished."""

    rows: list[Row]  # Empty except in process 0.
    divergence: DivergenceError | None  # Names the runs that did not finish.


def train(
    settings: Settings,
    directory: RunDirectory,
    *,
    resume: bool = False,
    devices: int | None = None,
    storage_directory: Path | None = None,
    tensorboard: bool = False,
) -> TrainingResult:
    """Trains all runs of `settings` into `directory`. Every process must call it.

    Raises:
      DivergenceError: All runs have diverged.
    """
    if resume:  # First, because the stored settings may be invalid for a mistyped ENV.
        directory.validate_resume_settings(settings)
    validate_settings(settings, Layout(1, devices).num_devices)
    if storage_directory is not None and settings.storage != "disk":
        raise UsageError("--storage-directory is for --storage disk only. Remove it.")
    if tensorboard:
        metrics.import_summary_writer()
    runs = list_runs(settings)
    layout = Layout(len(runs), devices)
    with contextlib.ExitStack() as stack:
        try:
            driver = stack.enter_context(contextlib.closing(make_driver(settings, runs, layout)))
            like = driver.describe_state()
            layout.validate_memory(
                like, _estimate_batch_bytes(settings, driver.learner.example.obs)
            )
        except (ValueError, TypeError) as error:
            raise UsageError(str(error)) from error  # The buffer or the network rejects a setting.
        evaluator = stack.enter_context(contextlib.closing(Evaluator(settings)))
        step = stack.enter_context(_lock_run_directory(directory, settings, resume))
        storage_directory = storage_directory or directory.observations
        state = stack.enter_context(
            driver.open_state(like, directory.checkpoints, step, storage_directory)
        )
        # No file of a resumed run may change before this line, when its checkpoint has loaded.
        loop = _TrainingLoop(settings, driver, evaluator, directory)
        if resume:
            loop.restore_outputs(state, step)
        if tensorboard and loop.is_writer:
            log_rows = stack.enter_context(
                metrics.open_tensorboard_log(directory.tensorboard, runs)
            )
            log_rows(loop.rows)
            loop.row_loggers.append(log_rows)
        loop.run_to_end(state, step // settings.num_envs)
        return TrainingResult(loop.rows, loop.make_divergence_error())


class _TrainingLoop:
    """Advances a driver, and writes its results. Only process 0 writes other than checkpoints.

    A diverged run stays in the vmapped program, where it cannot affect the others. It is no longer
    evaluated, and its policy is no longer exported.
    """

    def __init__(
        self, settings: Settings, driver: Driver, evaluator: Evaluator, directory: RunDirectory
    ) -> None:
        self._driver, self._evaluator, self._directory = driver, evaluator, directory
        self._settings, self.is_writer = settings, jax.process_index() == 0
        self._log = directory.open_metrics() if self.is_writer else None
        self.row_loggers: list[Callable[[list[Row]], None]] = []
        if self._log is not None:
            self.row_loggers.append(self._log.append)
        self._divergences: dict[int, str] = {}  # A description for each diverged run's index.
        self._reported_warnings: set[str] = set()

    @property
    def rows(self) -> list[Row]:
        """All rows of metrics so far."""
        return [] if self._log is None else self._log.rows

    def restore_outputs(self, state: RunState, step: int) -> None:
        """Makes all files consistent with the checkpoint at `step`, whenever the run was killed."""
        self._check_divergence(state, step, include_network=True)
        if self._log is not None:
            self._log.drop_rows_after(step)
            self._directory.write_settings(self._settings)
            self._finish_checkpoint(state, step)

    def run_to_end(self, state: RunState, vector_step: int) -> None:
        """Trains from `vector_step` to the last step."""
        settings, num_envs = self._settings, self._settings.num_envs
        end = -(-settings.steps // num_envs)
        elapsed = max((float(row.get("seconds") or 0) for row in self.rows), default=0)
        start_time = time.monotonic() - elapsed
        with tqdm(
            desc=settings.env,
            initial=vector_step * num_envs,
            total=end * num_envs,
            unit="step",
            unit_scale=True,
            miniters=1,
            mininterval=0.1 if sys.stderr.isatty() else 5,
            disable=not self.is_writer,
        ) as progress_bar:
            while vector_step < end:
                next_evaluation = _find_next_boundary(settings, vector_step, settings.eval_every)
                next_save = _find_next_boundary(settings, vector_step, settings.checkpoint_every)
                boundary = min(next_evaluation, next_save)
                state, stop = self._driver.advance(state, vector_step, boundary)
                jax.block_until_ready(state)
                progress_bar.update((stop - vector_step) * num_envs)
                vector_step, step = stop, stop * num_envs
                self._check_divergence(state, step, include_network=vector_step == boundary)
                if vector_step == next_evaluation:
                    state, mean_return = self._evaluate_runs(state, step, start_time)
                    progress_bar.set_postfix(eval_return=f"{mean_return:.1f}", refresh=False)
                    self._report_buffer_warnings(state)
                if vector_step == next_save:
                    checkpoints.save_checkpoint(self._directory.checkpoints, step, state)
                    if self.is_writer:
                        self._finish_checkpoint(state, step)

    def make_divergence_error(self) -> DivergenceError | None:
        """Returns an error that names the diverged runs, if there are any."""
        if not self._divergences:
            return None
        return DivergenceError(
            f"{len(self._divergences)} of {len(self._driver.runs)} runs diverged: "
            f"{'; '.join(self._divergences.values())}. Their last exported policies are kept. "
            "Train again with a lower --learning-rate or with --max-grad-norm, and check that the "
            "environment's observations and rewards are finite."
        )

    def _check_divergence(self, state: RunState, step: int, *, include_network: bool) -> None:
        """Records the runs that have a NaN or an infinity, and raises if that is all of them.

        The loss lags one update behind the network, so check both before using the network.
        """
        runs, known_count = self._driver.runs, len(self._divergences)
        network = state.shared.agent if include_network else None
        for part, tree in (("loss", state.shared.loss_sum), ("network", network)):
            for leaf in jax.tree.leaves(tree):
                is_finite = np.isfinite(np.asarray(leaf)).reshape(len(runs), -1).all(axis=1)
                for index in np.flatnonzero(~is_finite).tolist():
                    self._divergences.setdefault(
                        index, f"the {part} of {runs[index].name} is not finite at step {step:,}"
                    )
        if len(self._divergences) == len(runs) and (error := self.make_divergence_error()):
            raise error
        for description in list(self._divergences.values())[known_count:]:
            self._print_warning(f"Diverged: {description}. The other runs continue.")

    def _evaluate_runs(
        self, state: RunState, step: int, start_time: float
    ) -> tuple[RunState, float]:
        """Logs a row for each run, and returns the state and the finite runs' mean return.

        Every process evaluates, so that none waits long at the next collective.
        """
        driver = self._driver
        state, training_metrics = driver.collect_metrics(state)
        returns = {
            index: self._evaluator(policy, driver.runs[index].seed, step).mean()
            for index, policy in self._get_finite_policies(state).items()
        }
        common = {"step": step, "seconds": round(time.monotonic() - start_time, 2)}
        rows = []
        for index, run_metrics in enumerate(driver.layout.unstack_runs(training_metrics)):
            row = driver.runs[index].columns | {"eval_return": returns.get(index, math.nan)}
            rows.append({name: str(value) for name, value in (row | common | run_metrics).items()})
        for log_rows in self.row_loggers:
            log_rows(rows)
        return state, float(np.mean(list(returns.values())))

    def _report_buffer_warnings(self, state: RunState) -> None:
        """Prints each misuse of `add` that the buffers' counters show, once."""
        if isinstance(state.buffer, replay.HostBuffer):
            with warnings.catch_warnings(
                record=True, action="always", category=UserWarning
            ) as caught:
                state.buffer.stats()
            messages = [str(warning.message) for warning in caught]
        else:  # `replay.stats` rejects vmapped buffers.
            messages = statistics.describe_likely_mistakes(state.buffer)
        for message in messages:
            template = re.sub(r"[\d,]+", "", message)  # The counts grow from call to call.
            if template not in self._reported_warnings:
                self._reported_warnings.add(template)
                self._print_warning(f"In the steps stored from {self._settings.env}: {message}")

    def _finish_checkpoint(self, state: RunState, step: int) -> None:
        """Deletes the other checkpoints, and writes the policies and the learning curve."""
        directory = self._directory
        checkpoints.delete_other_checkpoints(directory.checkpoints, step)
        if not step:
            return
        for index, policy in self._get_finite_policies(state).items():
            path = directory.policies / f"{self._driver.runs[index].name}.msgpack"
            dqn.save_policy(path, policy, overwrite=True)
        try:
            directory.write_learning_curve(self._settings, self.rows)
        except OSError as error:  # On Windows, a viewer may hold the file open.
            self._print_warning(f"Cannot update {directory.plot_file.name}: {error}")

    def _get_finite_policies(self, state: RunState) -> dict[int, dqn.Policy]:
        net, notes = self._driver.learner.net, to_json(self._settings)
        return {
            index: dqn.Policy(net, params, notes)
            for index, params in enumerate(
                self._driver.layout.unstack_runs(state.shared.agent.params)
            )
            if index not in self._divergences
        }

    def _print_warning(self, message: str) -> None:
        if self.is_writer:
            metrics.print_warning(message)


def _estimate_batch_bytes(s: Settings, obs: PyTree) -> int:
    """Returns a lower bound on an update's memory: observations, rewards and activations."""
    frame_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(obs))
    step_bytes = frame_bytes * (s.frame_stack or 1) + 4 * (sum(s.hidden or ()) + s.num_atoms)
    step_count = s.sequence_length + s.burn_in if s.recurrent else 2
    return s.batch_size * (step_count * step_bytes + 4 * min(s.n_step, s.capacity // s.num_envs))


@contextlib.contextmanager
def _lock_run_directory(directory: RunDirectory, settings: Settings, resume: bool) -> Iterator[int]:
    """Locks the directory in process 0, and yields the first step in every process."""
    step, checksum = -1, zlib.crc32(to_json(settings).encode()) // 2
    with contextlib.ExitStack() as stack:
        try:
            if jax.process_index() == 0:
                stack.enter_context(directory.acquire_lock(settings, resume))
                step = _find_resume_step(directory) if resume else 0
        finally:
            # Also after an error, or the other processes would block forever.
            received = multihost_utils.broadcast_one_to_all(np.array([step, checksum], np.int32))
        step, expected_checksum = map(int, received)
        if step < 0:
            raise UsageError(f"Process 0 could not open {directory.path}: see its error.")
        if checksum != expected_checksum:
            raise UsageError("This process's settings differ from process 0's. Use the same flags.")
        if not directory.settings_file.exists():
            raise UsageError(
                f"This process cannot see process 0's {directory.path}. Use a shared file system."
            )
        yield step


def _find_resume_step(directory: RunDirectory) -> int:
    """Returns the last checkpoint's step. Raises if results show that a later one is missing."""
    s, step = directory.read_settings(), checkpoints.find_latest_step(directory.checkpoints)
    last_row_step = max((float(row["step"]) for row in directory.read_metrics()), default=0)
    next_save_step = _find_next_boundary(s, step // s.num_envs, s.checkpoint_every) * s.num_envs
    has_later_rows = last_row_step > next_save_step
    has_exports = directory.list_policy_files() or directory.plot_file.exists()
    if not step and (has_later_rows or has_exports):
        raise UsageError(
            f"{directory.path} has results, but its checkpoint is missing from "
            f"{directory.checkpoints}, and resuming from step 0 would overwrite them. Restore the "
            f"checkpoint, or train in another --out with --settings-file {directory.settings_file}."
        )
    if has_later_rows:
        raise UsageError(
            f"{directory.path} has results up to step {last_row_step:,.0f}, but its later "
            f"checkpoints are missing, and resuming from step {step:,} would overwrite them. "
            f"Restore the last checkpoint, or delete the rows after step {step:,} from "
            f"{directory.metrics_file.name}."
        )
    return step


def _find_next_boundary(settings: Settings, vector_step: int, period: int) -> int:
    """Returns the next vector step count that reaches a multiple of `period` steps, or the end."""
    step = (vector_step * settings.num_envs // period + 1) * period
    return -(-min(step, settings.steps) // settings.num_envs)
