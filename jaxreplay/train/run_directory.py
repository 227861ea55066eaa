"""A run directory: its paths, its lock, its settings and its learning curve."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from jaxreplay._utils import filesystem
from jaxreplay.plot import learning_curves
from jaxreplay.train.errors import DivergenceError, UsageError
from jaxreplay.train.metrics import MetricsLog, Row
from jaxreplay.train.runs import list_runs
from jaxreplay.train.settings import Settings, format_flag, parse_sweep
from jaxreplay.train.settings_file import from_json, to_json

_LOCK_NAME = ".lock"


class RunDirectory:
    """The output directory of one `jaxreplay train` command."""

    def __init__(self, path: Path) -> None:
        try:
            self.path = path = filesystem.to_local_path(path)
        except ValueError as error:
            raise UsageError(str(error)) from error
        self.settings_file, self.metrics_file = path / "settings.json", path / "metrics.csv"
        self.checkpoints, self.policies = path / "checkpoints", path / "policies"
        self.plot_file = path / "learning_curve.png"
        self.observations = path / "observations"
        self.tensorboard = path / "tensorboard"

    @classmethod
    def find_default(cls, env: str, resume: bool) -> RunDirectory:
        """Returns the next unused `runs/ENV-n`, or with `resume` the last used one."""
        stem = re.sub(r"[^\w.-]", "-", env)
        names = (re.fullmatch(rf"{re.escape(stem)}-(\d+)", p.name) for p in Path("runs").glob("*"))
        last = max((int(name[1]) for name in names if name), default=0)
        return cls(Path("runs", f"{stem}-{max(last, 1) if resume else last + 1}"))

    def read_settings(self) -> Settings:
        """Returns the contents of `settings.json`."""
        if not self.settings_file.is_file():
            raise UsageError(f"{self.path} holds no run: it has no settings.json. Check the path.")
        return from_json(self.settings_file.read_bytes(), self.settings_file)

    def write_settings(self, settings: Settings) -> None:
        """Replaces `settings.json` atomically."""
        filesystem.write_file_atomically(self.settings_file, to_json(settings).encode())

    def validate_resume_settings(self, settings: Settings) -> None:
        """Raises unless the stored run can be resumed with `settings`."""
        old, new = (dataclasses.asdict(s) for s in (self.read_settings(), settings))
        if old["env"] != new["env"]:
            raise UsageError(
                f"{self.path} holds a run of {old['env']}, not of {new['env']}. Resume it with "
                f"ENV {old['env']}, or start a new run in another --out."
            )
        # No schedule depends on `steps`, so a shorter run is a prefix of a longer one.
        new["steps"] = min(old["steps"], new["steps"])
        new |= {name: old[name] for name in ("checkpoint_every", "storage", "prefetch")}
        changes = [f"{format_flag(n)} {old[n]}, not {new[n]}" for n in old if old[n] != new[n]]
        if changes:
            raise UsageError(
                f"{self.path} was started with other settings: {'; '.join(changes)}. Resume "
                "with those, or start a new run in another --out."
            )

    @contextlib.contextmanager
    def acquire_lock(self, settings: Settings, resume: bool) -> Iterator[None]:
        """Locks the directory. For a new run, requires it to be empty and writes the settings.

        A new run that fails before its first result leaves no directory, unless it diverged.
        """
        if not resume:
            self._validate_empty()  # Also before locking, which writes to the directory.
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filesystem.lock_directory(self.path, _LOCK_NAME))
            except filesystem.DirectoryLockedError:
                raise UsageError(
                    f"{self.path} is locked by a running command. Stop it, or give another --out."
                ) from None
            if resume:
                self.validate_resume_settings(settings)
                yield
                return
            self._validate_empty()
            try:
                self.write_settings(settings)
                yield
            except Exception as error:
                has_results = self.metrics_file.exists() or self.checkpoints.exists()
                if not (has_results or isinstance(error, DivergenceError)):
                    self.settings_file.unlink(missing_ok=True)
                raise

    def list_policy_files(self) -> list[Path]:
        """Returns the exported policies, without hidden files such as macOS's `._*`."""
        return sorted(self.policies.glob("[!.]*.msgpack"))

    def open_metrics(self) -> MetricsLog:
        """Reads `metrics.csv`, and returns the log that updates it."""
        return MetricsLog(self.metrics_file, list_runs(self.read_settings()))

    def read_metrics(self) -> list[Row]:
        """Returns the cells of `metrics.csv` that training wrote, sorted by step."""
        return self.open_metrics().rows

    def write_learning_curve(self, settings: Settings, rows: list[Row]) -> None:
        """Writes `learning_curve.png`, with one curve for each point of the sweep."""
        axes = parse_sweep(settings)
        figure = Figure(layout="constrained")
        ax = figure.subplots()
        curves: dict[str, list[Row]] = {}
        for row in rows:
            label = ", ".join(f"{name} = {float(row[name]):.12g}" for name in axes)
            curves.setdefault(label, []).append(row)
        for label, curve in curves.items():
            steps, returns = ([float(row[x]) for row in curve] for x in ("step", "eval_return"))
            # The mean omits NaN, so without this note it would hide the diverged seeds.
            diverged_seeds = {row["seed"] for row in curve if row["eval_return"] == "nan"}
            note = f" ({len(diverged_seeds)} diverged)" * bool(diverged_seeds)
            learning_curves(steps, returns, label=(label + note).strip() or None, ax=ax)
        subtitle = f": mean and range of {settings.seeds} seeds" * (settings.seeds > 1)
        ax.set_title(settings.env + subtitle, parse_math=False)
        figure.savefig(self.plot_file)

    def _validate_empty(self) -> None:
        if self.path.exists() and (
            not self.path.is_dir() or any(p.name != _LOCK_NAME for p in self.path.iterdir())
        ):
            hint = ", or add --resume to continue its run" * self.settings_file.exists()
            raise UsageError(f"{self.path} is already in use. Give another --out{hint}.")
