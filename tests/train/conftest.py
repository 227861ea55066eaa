import pytest

from jaxreplay.train.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty directory, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        capsys.readouterr()
        main(command.split())
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def run_expecting_error(run_command, capsys):
    """Runs a command that must fail, and returns its one-line error."""

    def run_expecting_error(command):
        with pytest.raises(SystemExit) as exit_info:
            run_command(command)
        (line,) = capsys.readouterr().err.splitlines()
        assert exit_info.value.code == 2
        return line

    return run_expecting_error
