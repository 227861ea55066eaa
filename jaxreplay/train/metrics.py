"""A command's metrics: `metrics.csv`, which the user may edit at any time, and TensorBoard logs.

Columns are matched by name, and rows by their seed, swept values and step. All other columns and
rows belong to the user, and are written back unchanged.
"""

import contextlib
import csv
import io
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxreplay._utils.filesystem import write_file_atomically
from jaxreplay.train.errors import UsageError, translate_import_error
from jaxreplay.train.runs import Run

type Row = dict[str, str]
"""Cells by column name. Numbers have a decimal point."""

_METRIC_COLUMNS = (
    *("eval_return", "exploration", "loss", "steps_stored"),
    *("train_return", "updates", "seconds", "mean_value", "mean_target", "grad_norm"),
)
_DELIMITERS = ",;\t"
_BYTE_ORDER_MARK = "\ufeff"
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.IGNORECASE)
# Depending on the locale, each of 50.000 and 50,000 is fifty or fifty thousand.
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


class MetricsLog:
    """All rows of a run directory. The constructor reads them, and raises if that is ambiguous.

    From then on the rows in memory are authoritative, so nothing that happens to the file stops
    training or loses a row. Every write restores the rows that the file lacks. While the file
    cannot be read or written, all rows go to a backup file, which the next write merges.
    """

    def __init__(self, path: Path, runs: list[Run]) -> None:
        self._path, self._runs = path, runs
        self._backup_path = path.with_suffix(".backup.csv")
        self._last_error = ""
        self.rows = _MetricsTable(self._backup_path, runs).get_rows()
        self.rows = self._read_merged_table().get_rows()

    def append(self, rows: list[Row]) -> None:
        """Adds rows, and writes them to the file or else to the backup file."""
        self.rows += rows
        try:
            self._write_table(self._read_merged_table())
        except (UsageError, OSError) as error:
            backup = _MetricsTable(self._backup_path, self._runs, is_new=True)
            backup.add_missing_rows(self.rows)
            backup.write()
            if str(error) != self._last_error:
                print_warning(
                    f"Cannot update {self._path.name}: {error} Training continues, and writes its "
                    f"rows to {self._backup_path} until that is fixed."
                )
            self._last_error = str(error)

    def drop_rows_after(self, step: int) -> None:
        """Drops the rows that a run resumed at `step` will measure again."""
        if self.rows:
            table = self._read_merged_table()
            table.drop_rows_after(step)
            self._write_table(table)
            self.rows = table.get_rows()

    def _read_merged_table(self) -> _MetricsTable:
        table = _MetricsTable(self._path, self._runs)
        table.add_missing_rows(self.rows)
        return table

    def _write_table(self, table: _MetricsTable) -> None:
        table.write()
        self._backup_path.unlink(missing_ok=True)
        self._last_error = ""


def print_warning(message: str) -> None:
    """Prints one line to stderr, above the progress bar."""
    tqdm.write(f"jaxreplay: warning: {message}", file=sys.stderr)


class _MetricsTable:
    """The cells of one CSV file, which keeps its delimiter, decimal separator and encoding."""

    def __init__(self, path: Path, runs: list[Run], *, is_new: bool = False) -> None:
        self._path, self._run_keys = path, {tuple(run.columns.values()) for run in runs}
        self._key_columns = (*runs[0].columns, "step")
        self._own_columns = (*self._key_columns, *_METRIC_COLUMNS)
        self._data = path.read_bytes() if path.exists() and not is_new else b""
        # The user's cells keep their bytes, even if those are not UTF-8.
        self._text = self._data.decode("utf-8", "surrogateescape")
        self._delimiter, self._lines, header_index = self._find_header()
        self._header = self._lines[header_index]
        self._drop_truncated_line()
        body = self._lines[header_index + 1 :]
        self._has_decimal_comma = any(
            _DECIMAL_COMMA.fullmatch(text) and not _AMBIGUOUS_NUMBER.fullmatch(text)
            for cells in body
            for text in (self._get_cell(cells, name) for name in self._own_columns)
        )
        self._lines_by_key: dict[tuple[float, ...], list[str]] = {}
        for row_number, cells in enumerate(body, header_index + 2):
            self._index_row(row_number, cells)

    def get_rows(self) -> list[Row]:
        """Returns the cells that training wrote, sorted by step."""
        names = [name for name in self._own_columns if name in self._column_indices]
        keys = sorted(self._lines_by_key, key=lambda key: key[-1])
        rows = (
            {name: self._get_number_text(self._lines_by_key[key], name) for name in names}
            for key in keys
        )
        return [row for row in rows if row["eval_return"]]

    def add_missing_rows(self, rows: list[Row]) -> None:
        """Adds each row that is absent, or whose metrics `drop_rows_after` has cleared."""
        for row in rows:
            key = tuple(float(row[name]) for name in self._key_columns)
            if key not in self._lines_by_key:
                self._lines_by_key[key] = []
                self._lines.append(self._lines_by_key[key])
            cells = self._lines_by_key[key]
            if not self._get_cell(cells, "eval_return"):
                for name, text in row.items():
                    use_comma = self._has_decimal_comma and _parse_number(text) is not None
                    self._set_cell(cells, name, text.replace(".", ",") if use_comma else text)

    def drop_rows_after(self, step: int) -> None:
        """Drops the rows after `step`. A row with a user's cell only has its metrics cleared."""
        own_indices = {self._column_indices.get(name) for name in self._own_columns}
        dropped_ids = set()
        for key, cells in list(self._lines_by_key.items()):
            if key[-1] <= step:
                continue
            if any(cell for index, cell in enumerate(cells) if index not in own_indices):
                for name in self._column_indices.keys() & _METRIC_COLUMNS:
                    self._set_cell(cells, name, "")
            else:
                dropped_ids.add(id(self._lines_by_key.pop(key)))
        self._lines = [cells for cells in self._lines if id(cells) not in dropped_ids]

    def write(self) -> None:
        """Writes the table: by appending where possible, so that `tail -f` can follow it."""
        text = io.StringIO()
        text.write(_BYTE_ORDER_MARK * self._text.startswith(_BYTE_ORDER_MARK))
        csv.writer(text, delimiter=self._delimiter).writerows(self._lines)
        data = text.getvalue().encode("utf-8", "surrogateescape")
        if self._data and data.startswith(self._data):
            with self._path.open("ab") as file:
                file.write(data[len(self._data) :])
        else:
            write_file_atomically(self._path, data)

    def _find_header(self) -> tuple[str, list[list[str]], int]:
        """Returns the delimiter, all lines and the header's index, and indexes the columns."""
        text = self._text.removeprefix(_BYTE_ORDER_MARK)
        text = text if text.strip() else ",".join(self._own_columns) + "\n"
        missing = required = [*self._key_columns, "eval_return"]
        for delimiter in _DELIMITERS:
            lines = self._parse_lines(text, delimiter)
            for line_index, cells in enumerate(lines):
                names = [cell.strip().lower() for cell in cells]
                missing = min(missing, [name for name in required if name not in names], key=len)
                if not missing:
                    for name in self._own_columns:
                        if names.count(name) > 1:
                            raise self._make_error(f"has two columns named {name}. Rename one.")
                    self._column_indices = {name: index for index, name in enumerate(names)}
                    return delimiter, lines, line_index
        raise self._make_error(
            f"has no header with the columns {', '.join(missing)}. Restore their names, and save "
            "it as CSV in UTF-8, with commas, semicolons or tabs between the cells."
        )

    def _parse_lines(self, text: str, delimiter: str) -> list[list[str]]:
        try:
            return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
        except csv.Error as error:
            raise self._make_error(f"is not CSV: {error}. Save it as CSV in UTF-8.") from error

    def _drop_truncated_line(self) -> None:
        """Drops the partial row that a kill during an append leaves."""
        last = self._lines[-1]
        if self._text.endswith(("\n", "\r")) or last is self._header:
            return
        is_short = len(last) <= max(self._column_indices.get(name, 0) for name in _METRIC_COLUMNS)
        if is_short and all(_parse_number(cell) is not None for cell in last[:-1] or last if cell):
            self._lines.pop()

    def _index_row(self, row_number: int, cells: list[str]) -> None:
        """Validates a row and indexes it by its key, unless it is empty or the user's."""
        if all(_parse_number(self._get_cell(cells, name)) is None for name in self._key_columns):
            return
        for name in (*self._key_columns, "eval_return", "seconds"):
            text = self._get_cell(cells, name)
            if (text or name in self._key_columns) and not self._is_valid_number(text, name):
                raise self._make_error(
                    f"has {text!r} for {name} in row {row_number}, which is ambiguous or not a "
                    "valid number. Use one decimal separator throughout, and no thousands "
                    "separator."
                )
        key = tuple(float(self._get_number_text(cells, name)) for name in self._key_columns)
        label = ", ".join(f"{name} {self._get_cell(cells, name)}" for name in self._key_columns)
        if key[:-1] not in self._run_keys:
            raise self._make_error(
                f"has {label} in row {row_number}, which matches no run in settings.json. Restore "
                "the row's values, or move it to another file."
            )
        if self._lines_by_key.setdefault(key, cells) is not cells:
            raise self._make_error(
                f"has {label} a second time in row {row_number}. Delete one of the rows."
            )

    def _is_valid_number(self, text: str, column: str) -> bool:
        value, ambiguous = _parse_number(text), _AMBIGUOUS_NUMBER.fullmatch(text)
        if value is None:
            return False
        if column == "step":
            return value.is_integer() and not ambiguous
        return not ambiguous or ambiguous[1] == ("," if self._has_decimal_comma else ".")

    def _get_cell(self, cells: list[str], name: str) -> str:
        index = self._column_indices.get(name, len(cells))
        return cells[index].strip() if index < len(cells) else ""

    def _get_number_text(self, cells: list[str], name: str) -> str:
        return _replace_decimal_comma(self._get_cell(cells, name))

    def _set_cell(self, cells: list[str], name: str, text: str) -> None:
        if name not in self._column_indices:  # The user has deleted or renamed the column.
            self._column_indices[name] = max(map(len, self._lines))
            self._set_cell(self._header, name, name)
        index = self._column_indices[name]
        cells += [""] * (max(index + 1, len(self._header)) - len(cells))
        cells[index] = text

    def _make_error(self, problem: str) -> UsageError:
        return UsageError(f"{self._path} {problem}")


def _replace_decimal_comma(text: str) -> str:
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def _parse_number(text: str) -> float | None:
    try:
        return float(_replace_decimal_comma(text))
    except ValueError:
        return None


def import_summary_writer() -> Any:
    """Returns the class that writes TensorBoard's event files."""
    with translate_import_error("tensorboard"):
        from tensorboardX import SummaryWriter
    return SummaryWriter


@contextlib.contextmanager
def open_tensorboard_log(directory: Path, runs: list[Run]) -> Iterator[Callable[[list[Row]], None]]:
    """Yields a function that logs each row to its run's subdirectory of `directory`.

    Earlier events are purged, because a resumed run may measure some steps again.
    """
    writer_class = import_summary_writer()
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(writer_class(str(directory.absolute() / run.name), purge_step=0))
            for run in runs
        ]

        def log_rows(rows: list[Row]) -> None:
            for run, writer in zip(runs, writers, strict=True):
                for row in filter(run.matches_row, rows):
                    for name in row.keys() - {*run.columns, "step"}:
                        if (value := _parse_number(row[name])) is not None:
                            writer.add_scalar(name, value, int(float(row["step"])))
                writer.flush()

        yield log_rows
