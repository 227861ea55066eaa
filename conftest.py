"""Configures JAX for the tests, selects the slow ones, and defines the names that doctests use."""

import os

import jax
import numpy as np
import pytest

import jaxreplay as replay

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# These are compiled with every LLVM optimization, as users' programs are.
OPTIMIZED_MODULES = {
    "test_backend",
    "test_histories",
    "test_learning",
    "test_observations",
    "test_sum_tree",
}


def pytest_configure(config):
    """Enables one compilation cache for all workers and subprocesses. `--cache-clear` empties it.

    JAX does not write an entry atomically. A partial entry fails to decompress, so its reader
    warns and compiles the program again.
    """
    defaults = {"jax_persistent_cache_min_compile_time_secs": 0}
    if hasattr(config, "cache"):
        defaults["jax_compilation_cache_dir"] = str(config.cache.mkdir("jax"))
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks as slow the doctests, and each case whose id its `slow_except` marker omits."""
    unmatched_ids = {}
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("slow")
        elif marker := item.get_closest_marker("slow_except"):
            test_name = item.nodeid.partition("[")[0]
            unmatched_ids.setdefault(test_name, set(marker.args)).discard(item.callspec.id)
            if item.callspec.id not in marker.args:
                item.add_marker("slow")
    # A command that names single cases, or reruns the failed ones, does not collect the others.
    is_complete = not config.getoption("lf", False) and not any("[" in x for x in config.args)
    for test_name, ids in unmatched_ids.items():
        if ids and is_complete:
            raise pytest.UsageError(f"slow_except lists {ids}, but {test_name} has no such case.")


@pytest.fixture(autouse=True, scope="module")
def _disable_llvm_optimizations(request):
    """Applies to subprocesses too. XLA's fusion and copy insertion are unaffected."""
    is_disabled = request.path.stem not in OPTIMIZED_MODULES
    jax.config.update("jax_disable_most_optimizations", is_disabled)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(is_disabled)))
        yield


@pytest.fixture(autouse=True)
def _fill_doctest_namespace(request, doctest_namespace):
    """Defines the names that docs/reference.md introduces."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    example = replay.Transition(0.0, 0, 0.0, 0.0, False, False)
    steps = replay.Transition(
        obs=np.array([0.0, 1.0, 2.0, 10.0, 11.0]),
        action=np.array([0, 1, 0, 1, 0]),
        reward=np.array([1.0, 2.0, 3.0, 4.0, 5.0]),
        next_obs=np.array([1.0, 2.0, 3.0, 11.0, 12.0]),
        terminated=np.array([False, False, True, False, False]),
        truncated=np.zeros(5, bool),
    )
    doctest_namespace.update(
        jax=jax,
        np=np,
        replay=replay,
        example=example,
        steps=steps,
        state=replay.add(replay.init(example, 100), steps),
        key=jax.random.key(0),
        directory=request.getfixturevalue("tmp_path"),
    )
