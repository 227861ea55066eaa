"""The `jaxreplay` command."""

import sys
from collections.abc import Sequence

from jaxreplay.train.errors import UsageError, translate_import_error, translate_memory_error

_USAGE = """\
usage: jaxreplay COMMAND ...

  jaxreplay train ENV     train a DQN, as in: jaxreplay train CartPole-v1
  jaxreplay eval DIR      evaluate a run's exported policies
  jaxreplay inspect DIR   describe a run's replay buffers

Add --help to a command for its flags."""


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command. A user error prints one line and exits with status 2."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(_USAGE)
        return
    try:
        if command not in ("train", "eval", "inspect"):
            raise UsageError(f"There is no command {command!r}: use train, eval or inspect.")
        with translate_import_error("train"):
            from jaxreplay.train import commands
        handlers = {
            "train": commands.run_train,
            "eval": commands.run_eval,
            "inspect": commands.run_inspect,
        }
        with translate_memory_error():
            for line in handlers[command](arguments):
                print(line, flush=True)
    except (UsageError, ModuleNotFoundError, OSError) as error:
        print("jaxreplay:", *str(error).split(), file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
