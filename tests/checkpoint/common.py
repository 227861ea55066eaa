"""Shared by the checkpoint tests."""

import pathlib

import jaxreplay as replay

DATA = pathlib.Path(__file__).parent.parent / "data"
FORMAT_1 = DATA / "format_1"  # Written by jaxreplay 0.1.0, through Orbax.


def save_and_load(state, directory, like=None):
    replay.save(directory / "buffer", state, overwrite=True)
    return replay.load(directory / "buffer", like)
