"""The smaller functions, each called alone in the three ways that users call them."""

import functools

import jax
import jax.numpy as jnp

import jaxreplay as replay
from benchmarks.contenders import Jaxreplay
from benchmarks.cycles import Run, compare_runs, make_full_state
from benchmarks.workloads import CONTROL

CALL_COUNT, BUFFER_COUNT = 100, 8
SAMPLERS = {
    "steps": functools.partial(replay.sample, batch_size=CONTROL.batch_size),
    "runs": functools.partial(replay.sample_sequences, batch_size=8, length=32),
}


def _list_functions(state):
    """Returns each function as `(state, input) -> result`, with a generator of its input."""
    w = CONTROL

    def sample_batch(key):
        return replay.sample(state, key, w.batch_size, n_step=w.n_step)

    def make_obs(key):
        return jax.random.normal(key, (w.num_envs, *w.obs.shape))

    def make_frames(key):
        return jnp.stack([make_obs(key)] * 4, axis=1), make_obs(key), make_obs(key)[:, 0] > 0

    def make_errors(key):
        error = jax.random.normal(key, (w.batch_size, 40))
        return error, error < 1

    return {
        "recent_obs": (replay.recent_obs, make_obs),
        "push_frame": (lambda _, x: replay.push_frame(*x), make_frames),
        "next_index": (replay.next_index, lambda key: sample_batch(key).index),
        "index_by_age": (
            lambda state, age: replay.index_by_age(state, age % w.num_envs, age),
            lambda key: jax.random.randint(key, (w.batch_size,), 0, 1000),
        ),
        "summarize": (lambda _, x: replay.summarize(x), sample_batch),
        "sequence_priority": (lambda _, x: replay.sequence_priority(*x), make_errors),
        "sample_each of two": (functools.partial(replay.sample_each, **SAMPLERS), lambda key: key),
        "end_episodes": (
            functools.partial(replay.end_episodes, donate=True),
            lambda key: make_obs(key)[:, 0] > 0,
        ),
        "reset_default_priority": (
            lambda state, _: replay.reset_default_priority(state, donate=True),
            jax.random.uniform,
        ),
        "set_alpha": (functools.partial(replay.set_alpha, donate=True), jax.random.uniform),
    }


def _apply_function(fn, state, x):
    result = fn(state, x)
    return (result, None) if isinstance(result, replay.State) else (state, result)


def _make_run(name, calls, state):
    state_cell = [jax.tree.map(jnp.copy, state)]

    def execute():
        state_cell[0] = jax.block_until_ready(calls(state_cell[0]))[0]

    return Run(name, execute, CALL_COUNT)


def _make_runs(fn, state, inputs):
    step = functools.partial(_apply_function, fn)
    inputs_by_call = [jax.tree.map(lambda x, t=t: x[t], inputs) for t in range(CALL_COUNT)]

    def call_in_loop(state):
        for x in inputs_by_call:
            state, result = step(state, x)
        return state, result

    def compile_scan(step, inputs):
        compiled = jax.jit(functools.partial(jax.lax.scan, step), donate_argnums=0)
        return lambda state: compiled(state, inputs)

    def repeat_tree(tree, axis):
        return jax.tree.map(lambda x: jnp.stack([x] * BUFFER_COUNT, axis), tree)

    return [
        _make_run("scan", compile_scan(step, inputs), state),
        _make_run("loop", call_in_loop, state),
        _make_run(
            f"{BUFFER_COUNT} under vmap",
            compile_scan(jax.vmap(step), repeat_tree(inputs, 1)),
            repeat_tree(state, 0),
        ),
    ]


def time_functions():
    """The smaller functions, on the control workload with 2**16 steps"""
    state = make_full_state(Jaxreplay(CONTROL.replace(capacity=2**16)))
    for name, (fn, make_input) in _list_functions(state).items():
        inputs = jax.vmap(make_input)(jax.random.split(jax.random.key(0), CALL_COUNT))
        yield compare_runs(name, _make_runs(fn, state, inputs))
