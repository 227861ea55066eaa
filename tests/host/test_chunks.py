"""Chunks of many lengths: their contents, and the programs that they compile."""

import gc
import weakref

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import assert_identical
from tests.host.counting import make_buffer, make_step


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("on_disk", [False, True])
def test_padded_chunks_equal_their_steps_added_one_by_one(tmp_path, on_disk):
    buffer = make_buffer(directory=tmp_path if on_disk else None)
    reference, rng, start = make_buffer(), np.random.default_rng(0), 0
    buffer._parser._exact_lengths |= {100, 101, 102}  # As if these lengths had come first.
    for length in range(17):
        steps = [make_step(0, start + t) for t in range(length + 1)]
        chunk = jax.tree.map(lambda *x: np.stack(x)[:-1], *steps)
        mask = [None, rng.random(length) < 0.7, True][length % 3]
        priority = rng.random(length, np.float32) if length % 2 else np.float32(length + 1)
        buffer.add(chunk, priority=priority, mask=mask, env=0)
        for t in np.flatnonzero(np.broadcast_to(True if mask is None else mask, length)):
            reference.add(steps[t], priority=np.broadcast_to(priority, length)[t], env=0)
        start += length
    with pytest.raises(ValueError, match=r"mask has shape \(1,\).*\(16,\)"):
        buffer.add(chunk, mask=[True], env=0)
    assert_identical(buffer.state, reference.state)


def test_many_chunk_lengths_compile_few_programs_which_close_releases():
    backend = jax.devices()[0].client
    buffer = replay.HostBuffer.from_state(replay.init_items(np.int16(0), 3000, prioritized=False))
    existing = backend.live_executables()
    lengths = [*range(1, 65), *range(64, 40, -1)]
    for length in lengths:
        buffer.add(np.full(length, length, np.int16))
    assert len(buffer) == 3000
    # Three exact lengths, and 16, 32 and 64.
    assert 0 < len(backend.live_executables()) - len(existing) <= 6
    items, cache = buffer.state, weakref.ref(buffer._engine.cache)
    executable_count = len(backend.live_executables())
    buffer.close()
    gc.collect()
    assert cache() is None and len(backend.live_executables()) <= executable_count - 6
    assert replay.contents(items).tolist() == np.repeat(lengths, lengths)[-3000:].tolist()
