"""Lists the public names in docs/reference.md, in the order of docs/api.md."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from typing import TypeAliasType

import jaxreplay

DOCS = Path(__file__).parent.parent / "docs"
GENERATED_MARKER = "writes this page. -->\n"


def format_row(package, name):
    value = getattr(importlib.import_module(package), name)
    is_defined_here = getattr(value, "__module__", "").startswith("jaxreplay.")
    if not is_defined_here or isinstance(value, TypeAliasType):
        return ""  # A type alias has no docstring.
    summary = inspect.getdoc(value).splitlines()[0].replace("|", "\\|")
    file = value.__module__.removeprefix("jaxreplay.").replace(".", "/")
    file += "/__init__" * hasattr(importlib.import_module(value.__module__), "__path__")
    return f"| `{name}` | {summary} | `{file}.py` |\n"


def page():
    text = (DOCS / "reference.md").read_text(encoding="utf-8").partition(GENERATED_MARKER)[0]
    text += GENERATED_MARKER
    for heading, path in re.findall(r"^(?:(## .*)|::: (.*))$", (DOCS / "api.md").read_text(), re.M):
        if heading:
            text += f"\n{heading}\n\n| name | summary | file |\n|---|---|---|\n"
        elif path.rpartition(".")[2] not in jaxreplay.__all__:
            text += "".join(format_row(path, name) for name in pkgutil.resolve_name(path).__all__)
        else:
            text += format_row(*path.rsplit(".", 1))
    return text


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(page(), encoding="utf-8")
