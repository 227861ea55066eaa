"""Formats arrays, byte counts and tables of leaves, as text and as HTML."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

Row = tuple[str, str]


def format_leaf(leaf: Any) -> str:
    """Formats an array as `float32[16, 4]`, and appends its value if it is a concrete scalar."""
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return repr(leaf)
    text = f"{leaf.dtype}{list(leaf.shape)}"
    return f"{text} = {leaf!s}" if not leaf.shape and is_concrete(leaf) else text


def is_concrete(leaf: Any) -> bool:
    """Returns whether `leaf` is an array whose values can be read now."""
    if isinstance(leaf, jax.core.Tracer):
        return False
    if isinstance(leaf, jax.Array):
        return not leaf.is_deleted()
    return isinstance(leaf, np.ndarray | np.generic)


def format_leaf_rows(tree: Any) -> list[Row]:
    """Returns the name and description of each leaf."""
    return [
        (jax.tree_util.keystr(path).lstrip("."), format_leaf(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def format_text_table(title: str, rows: Sequence[Row]) -> str:
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join([title, *(f"  {name:{width}}  {value}" for name, value in rows)])


def format_html_table(title: str, rows: Iterable[Row]) -> str:
    cell = '<td style="text-align: left"><code>{}</code></td>'
    body = "".join(
        f"<tr>{cell.format(html.escape(name))}{cell.format(html.escape(value))}</tr>"
        for name, value in rows
    )
    head = f'<tr><th colspan="2" style="text-align: left">{html.escape(title)}</th></tr>'
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def format_count(count: str, noun: str) -> str:
    """Returns "1 episode" or "3 episodes", given a formatted `count`."""
    return f"{count} {noun}{'' if count == '1' else 's'}"


def format_bytes(num_bytes: float) -> str:
    """Formats a number of bytes as `7.1 GB`."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= factor:
            return f"{num_bytes / factor:,.1f} {unit}"
    return f"{num_bytes:.0f} bytes"
