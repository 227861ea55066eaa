"""Errors that the command line reports in one line."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

import jax


class UsageError(ValueError):
    """An error that the user can fix. Its message says how."""


class DivergenceError(UsageError):
    """The loss or the network of at least one run is NaN or infinite."""


@contextlib.contextmanager
def translate_import_error(extra: str) -> Iterator[None]:
    """Re-raises a failed import with the name of the extra that provides the module."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with: pip install 'jaxreplay[{extra}]'",
            name=error.name,
        ) from error


@contextlib.contextmanager
def translate_memory_error() -> Iterator[None]:
    """Re-raises a failed allocation as a `UsageError` that names the flags to lower."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        summary = str(error).partition("\n")[0]
        if not (isinstance(error, MemoryError) or "out of memory" in summary.lower()):
            raise
        raise UsageError(
            "There is not enough memory. Lower --batch-size, --capacity, --num-envs, --seeds, "
            f"--hidden or the number of evaluation episodes. ({summary})"
        ) from error


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the closest match in `known`, or "" if there is none."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
