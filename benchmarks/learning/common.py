"""Runs `jaxreplay train`, reads its metrics, and saves plots."""

import argparse
import csv
import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


@dataclasses.dataclass
class Result:
    metrics: dict  # Each column of metrics.csv, as `[seeds, T]`.

    @property
    def seconds(self):
        return self.metrics["seconds"][0, -1]

    @property
    def steps(self):
        return self.metrics["step"][0]

    @property
    def returns(self):
        return self.metrics["eval_return"]


def read_metrics(run_directory):
    with open(run_directory / "metrics.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    seed_count = len({row["seed"] for row in rows})
    columns = {name: np.array([float(row[name] or "nan") for row in rows]) for name in rows[0]}
    return {name: values.reshape(-1, seed_count).T for name, values in columns.items()}


def run_training(command, output_directory=None, environment=None):
    """Runs `jaxreplay train COMMAND` in a subprocess, and returns its `Result`.

    It resumes a run that `output_directory` already holds. The default is a temporary directory.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(output_directory or temporary_directory)
        flags = ["--out", str(directory), *["--resume"] * (directory / "settings.json").exists()]
        argv = [sys.executable, "-m", "jaxreplay", "train", *command.split(), *flags]
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, env=environment)
        return Result(read_metrics(directory))


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    default = Path(__file__).parents[2] / "docs" / "img"
    parser.add_argument("--plots", type=Path, default=default, help="output directory of the plot")
    return parser


def save_figure(figure, directory, name):
    directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(directory / f"{name}.png", dpi=100)


def format_mean_and_range(values):
    return f"{np.mean(values):.1f} ({np.min(values):.1f} to {np.max(values):.1f})"
