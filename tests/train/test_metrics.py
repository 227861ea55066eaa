"""`metrics.csv` as users and spreadsheets edit it, between commands and during training."""

import csv

import pytest

pytest.importorskip("gymnax")
from jaxreplay.train.commands import describe_results
from jaxreplay.train.errors import UsageError
from jaxreplay.train.metrics import MetricsLog
from jaxreplay.train.runs import Run
from jaxreplay.train.settings import Settings


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.csv"


def open_log(path, data=None):
    if data is not None:
        path.write_bytes(data)
    return MetricsLog(path, [Run(0, {})])


def make_row(step, eval_return="1.5", **cells):
    return {"seed": "0", "step": str(step), "eval_return": eval_return} | cells


def read_steps(path):
    return [float(row["step"]) for row in open_log(path).rows]


def summarize_file(path):
    return next(describe_results(Settings(""), open_log(path).rows))


SPREADSHEET_FILES = {
    "added": b"seed,step,eval_return,loss,note\n0,64,10.4,1,caf\xe9\n0,128,9.9,2\n",
    "swapped": b"note,seed,step,loss,eval_return\ncaf\xe9,0,64,1,10.4\n,0,128,2,9.9",
    "semicolons": b"\xef\xbb\xbfseed;step;eval_return;loss\r\n0;64;10.4;1;caf\xe9\r\n"
    b"0;128;9.9;2\r\n",
    "decimal-commas": b"seed;step;eval_return;loss\n0;64;10,400;1;caf\xe9\n0;1,28E+02;9,9;2\n",
    "quoted-commas": b'seed,step,eval_return\n0,64,"10,4",caf\xe9\n0,128,"9,9"\n',
    "sorted": b"seed\tstep\teval_return\n0\t1.28E+02\t9.9\n0.0\t64.0\t10.4\tcaf\xe9\n",
    "title-and-empty-rows": b"caf\xe9,,\nSeed, Step, eval_return\n,,\n0,64,10.4\n\n0,128,9.9\n,,\n"
    b"mean,,10.15\n",
    "truncated": b"seed,step,eval_return,loss,\n0,64,10.4,1,caf\xe9\n0,128,9.9,2,\n0,19",
}


@pytest.mark.parametrize("name", SPREADSHEET_FILES)
def test_spreadsheet_formats_give_the_same_results(path, name):
    log = open_log(path, SPREADSHEET_FILES[name])
    assert "evaluation return 9.9 at step 128 (best 10.4)" in summarize_file(path)
    log.drop_rows_after(128)
    log.append([make_row(192, "3.5", loss="99")])
    assert "evaluation return 3.5 at step 192 (best 10.4)" in summarize_file(path)
    assert read_steps(path) == [64, 128, 192]
    assert open_log(path).rows[-1]["loss"] == "99"
    assert b"caf\xe9" in path.read_bytes()


def test_file_saved_with_decimal_commas_during_training_keeps_them(path):
    (log := open_log(path)).append([make_row(64)])
    path.write_bytes(b"seed;step;eval_return\r\n0;64;1,5\r\n")
    log.append([make_row(128, "2.125")])
    assert path.read_bytes() == b"seed;step;eval_return\r\n0;64;1,5\r\n0;128;2,125\r\n"
    assert [row["eval_return"] for row in open_log(path).rows] == ["1.5", "2.125"]


def test_rows_overwritten_by_a_stale_copy_are_restored(path):
    (log := open_log(path)).append([make_row(64)])
    stale_copy = path.read_bytes()
    log.append([make_row(128)])
    path.write_bytes(stale_copy)
    log.append([make_row(192)])
    assert read_steps(path) == [64, 128, 192]


def test_rows_survive_while_the_file_is_inaccessible(path, capsys):
    log = open_log(path)
    path.mkdir()  # Opening it fails, as it does while Excel has the file open on Windows.
    log.append([make_row(64)])
    log.append([make_row(128)])
    assert capsys.readouterr().err.count("Cannot update metrics.csv") == 1
    path.rmdir()
    assert read_steps(path) == [64, 128]
    log.append([make_row(192)])
    assert list(path.parent.iterdir()) == [path] and read_steps(path) == [64, 128, 192]


def test_user_cell_survives_in_a_row_that_is_measured_again(path):
    log = open_log(path, b"seed,step,note,eval_return\n0,64,odd,1\n0,128,,2\n")
    log.drop_rows_after(0)
    assert read_steps(path) == []
    log.append([make_row(64, "5")])
    assert list(csv.reader(path.read_text().splitlines()))[1:] == [["0", "64", "odd", "5"]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"seed;step;eval_return\n0;64;1,234\n", "'1,234' for eval_return in row 2"),
        (b"seed;step;eval_return\n0;64;9,5\n0;128;1.234\n", "'1.234' for eval_return in row 3"),
        (b"seed;step;eval_return\n0;64;1.234,5\n", "'1.234,5' for eval_return in row 2"),
        (b"seed;step;eval_return\n0;50.000;10\n", "'50.000' for step in row 2"),
        (b"seed;step;eval_return\n0;50,000;9,5\n", "'50,000' for step in row 2"),
        (b"seed,step,return\n0,64,10\n", "no header with the columns eval_return"),
        (b"seed,step,eval_return,step\n0,64,10,1\n", "two columns named step"),
        (b"seed,step,eval_return\n0,64,10\n0,64,11\n", "second time in row 3"),
        (b"seed,step,eval_return\n5,64,10\n", "matches no run"),
        ("seed,step,eval_return\n0,64,10\n".encode("utf-16"), "CSV in UTF-8"),
    ],
)
def test_ambiguous_file_is_rejected_and_unchanged(path, data, message):
    with pytest.raises(UsageError, match=message):
        open_log(path, data).drop_rows_after(0)
    assert path.read_bytes() == data
