"""The code matches docs/architecture.md: its import diagram, its call paths and its owners."""

import ast
import dataclasses
import graphlib
import itertools
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as replay

ROOT = Path(replay.__file__).parent
SHARED_PRIMITIVES = {"_utils", "backend", "types"}


def get_module_name(path):
    """Returns the dotted name below `jaxreplay`, which is empty for the package itself."""
    return ".".join(
        x for x in Path(path).relative_to(ROOT).with_suffix("").parts if x != "__init__"
    )


MODULES = {get_module_name(x): ast.parse(x.read_text(encoding="utf-8")) for x in ROOT.rglob("*.py")}


def read_diagram():
    """Returns the box of each top-level module, and the arrows between boxes."""
    text = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    graph = re.search(r"graph TD\n(.*?)```", text, re.DOTALL)[1]
    labels = dict(re.findall(r'(\w+)\["(.*?)"\]', graph))
    chains = [re.sub(r'\[".*?"\]', "", line).strip().split(" --> ") for line in graph.splitlines()]
    boxes = {
        name: box for box in itertools.chain(*chains) for name in labels.get(box, box).split(", ")
    }
    return boxes, {pair for chain in chains for pair in itertools.pairwise(chain)}


def list_imports(tree):
    """Yields the modules that a module uses, also inside functions or through a public name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "jaxreplay":
            package, names = node.module.partition(".")[2], [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "replay":
            package, names = "", [node.attr]
        else:
            continue
        for name in names:
            if not package and name in replay.__all__:
                yield getattr(replay, name).__module__.removeprefix("jaxreplay.")
            elif (module := f"{package}.{name}".lstrip(".")) in MODULES:
                yield module
            elif package:
                yield package


IMPORTS = {module: set(list_imports(tree)) for module, tree in MODULES.items()}


def test_modules_have_no_import_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_the_diagram_shows_the_imports():
    boxes, arrows = read_diagram()
    edges = {
        (boxes[module.partition(".")[0]], boxes[name.partition(".")[0]])
        for module, names in IMPORTS.items()
        if module not in ("", "__main__")
        for name in names
    }
    reachable = set(arrows)
    for _ in boxes:
        reachable |= {(a, d) for a, b in reachable for c, d in arrows if b == c}
    assert not any(a == b for a, b in reachable)
    assert {(a, b) for a, b in edges if a != b} - reachable == set()
    assert arrows - edges == set()


def record_called_modules(call):
    """Returns the modules whose functions run while `call` is traced."""
    paths, previous = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: paths.add(frame.f_code.co_filename))
    try:
        jax.eval_shape(call)
    finally:
        sys.setprofile(previous)
    return {get_module_name(path) for path in paths if Path(path).is_relative_to(ROOT)}


@pytest.mark.parametrize("prioritized", [True, False])
def test_add_and_sample_each_cross_at_most_ten_modules(prioritized):
    # No other test uses these sizes, so JAX has no cached trace that would hide a module.
    step = replay.Transition(np.zeros(13), 0, 0.0, np.zeros(13), False, False)
    state = replay.init(step, 777, num_envs=7, prioritized=prioritized)
    steps = jax.tree.map(lambda x: np.stack([x] * 7), step)
    for call in (
        lambda: replay.add(state, steps),
        lambda: replay.sample(state, jax.random.key(0), 11, n_step=3),
    ):
        modules = record_called_modules(call)
        modules = {name for name in modules if name.partition(".")[0] not in SHARED_PRIMITIVES}
        assert "buffer.observations" in modules
        assert len(modules) <= 10, sorted(modules)


def test_only_its_owner_touches_an_array():
    source = (ROOT / "buffer" / "state.py").read_text(encoding="utf-8")
    fields = source[source.index("class State(") :]
    owners = dict(re.findall(r"^    (\w+): .*  # (\w+)$", fields, re.MULTILINE))
    assert {field.name for field in dataclasses.fields(replay.State)} == {*owners, "config"}
    touched = {
        (module, name)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        for name in map(node.__dict__.get, ("attr", "arg", "value"))
        if isinstance(name, str) and name in owners and module != "buffer.state"
    }
    assert touched == {(f"buffer.{owner}", name) for name, owner in owners.items()}


def test_only_the_backend_knows_the_platform():
    for module, tree in MODULES.items():
        tuning = re.findall(r"platform_dependent|optimization_barrier", ast.unparse(tree))
        assert module.startswith("backend") or not tuning, module


def test_only_one_module_uses_the_internals_of_jax():
    pattern = r"jax\.(_src|extend|interpreters)|jaxlib|mlir"
    users = {module for module, tree in MODULES.items() if re.search(pattern, ast.unparse(tree))}
    assert users == {"backend.internals"}
