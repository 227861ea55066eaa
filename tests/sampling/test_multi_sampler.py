import functools
import re

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import assert_identical
from tests.small import EXAMPLE, KEY, make_buffer, make_episode, stack_environments, with_priorities

SAMPLER = functools.partial(replay.sample, batch_size=(20, 1))


def test_samplers_key_depends_only_on_its_name():
    state = with_priorities(np.ones(8))
    alone = replay.sample_each(state, KEY, critic=SAMPLER)
    both = jax.jit(lambda state: replay.sample_each(state, KEY, actor=SAMPLER, critic=SAMPLER))(
        state
    )
    assert_identical(alone["critic"], both["critic"])
    assert both["actor"].action.tolist() != both["critic"].action.tolist()


def test_summary_counts_valid_rows_and_distinguishes_environments():
    state = make_buffer(stack_environments(*[make_episode([1, 1, 1])] * 2), num_envs=2)
    batch = replay.get(state, replay.index_at(state, np.array([0, 0, 2, 3, -1])), n_step=2)
    summary = replay.summarize(batch.replace(weight=np.float32([1, 1, 2, 2, 0])))
    np.testing.assert_allclose(jax.tree.leaves(summary), [3, 2, 7 / 4, 36 / 10], rtol=1e-6)
    assert jax.tree.leaves(replay.summarize(replay.sample(make_buffer(), KEY, 4))) == [0] * 4


@pytest.mark.parametrize(
    ("select_fields", "gathers"),
    [
        (lambda batch: batch.reward, []),
        (lambda batch: batch.obs, ["37"]),
        (lambda batch: (batch.obs, batch.next_obs, batch.extras), ["37", "37", "53"]),
    ],
)
def test_unused_fields_are_never_gathered(select_fields, gathers):
    example = EXAMPLE.replace(obs=np.zeros(37), next_obs=np.zeros(37), extras=np.zeros(53))
    sample_fields = jax.jit(lambda state: select_fields(replay.sample(state, KEY, 16, n_step=3)))
    program = sample_fields.lower(replay.init(example, 100)).compile().as_text()
    assert sorted(re.findall(r" gather\(.*slice_sizes=\{1,(37|53)\}", program)) == gathers
