"""Experience replay for reinforcement learning in JAX.

`init` creates a buffer from one example of a `Transition`. `add`, `sample` and `update_priorities`
are pure functions of it, for `jit`, `scan` and `vmap`, and `HostBuffer` serves Python loops. The
subpackages are `dqn`, `offline`, `plot` and `train`.

In docstrings' examples, `replay` is this package and `example` is one step. `state` holds `steps`:
an episode with the rewards 1, 2 and 3 that terminated, and a running one with 4 and 5.
"""

from jaxreplay.buffer.state import State, capacity, nbytes
from jaxreplay.checkpoint import load, save
from jaxreplay.host import ClosedError, HostBuffer, RateLimit
from jaxreplay.inspection import printing as _printing  # noqa: F401 (registers `repr(State)`)
from jaxreplay.inspection.contents import Episode, EpisodeList, contents, episodes, priorities
from jaxreplay.inspection.in_place import assert_in_place
from jaxreplay.inspection.statistics import Stats, metrics, stats
from jaxreplay.resizing import merge, resize
from jaxreplay.sampling.cursor import Cursor, read_next
from jaxreplay.sampling.episodes import get_episodes, sample_episodes
from jaxreplay.sampling.epochs import epoch_index, num_minibatches
from jaxreplay.sampling.frames import push_frame, recent_obs
from jaxreplay.sampling.hindsight import Goals, get_hindsight, sample_hindsight
from jaxreplay.sampling.indices import index_at, index_by_age, next_index, size
from jaxreplay.sampling.items import get_items, sample_items
from jaxreplay.sampling.mixture import MixtureIndex, sample_mixture, update_mixture
from jaxreplay.sampling.multi_sampler import Summary, sample_each, summarize
from jaxreplay.sampling.rules import Prioritized, Recent, Uniform, draw
from jaxreplay.sampling.sequences import get_sequences, sample_sequences, sequence_priority
from jaxreplay.sampling.transitions import get, sample
from jaxreplay.types import Batch, Draw, Episodes, Index, Items, Sequences, Transition
from jaxreplay.writing.add import add
from jaxreplay.writing.create import init, init_items
from jaxreplay.writing.updates import (
    clear,
    end_episodes,
    reset_default_priority,
    set_alpha,
    update_extras,
    update_priorities,
    update_rewards,
)

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "ClosedError",
    "Cursor",
    "Draw",
    "Episode",
    "EpisodeList",
    "Episodes",
    "Goals",
    "HostBuffer",
    "Index",
    "Items",
    "MixtureIndex",
    "Prioritized",
    "RateLimit",
    "Recent",
    "Sequences",
    "State",
    "Stats",
    "Summary",
    "Transition",
    "Uniform",
    "add",
    "assert_in_place",
    "capacity",
    "clear",
    "contents",
    "draw",
    "end_episodes",
    "episodes",
    "epoch_index",
    "get",
    "get_episodes",
    "get_hindsight",
    "get_items",
    "get_sequences",
    "index_at",
    "index_by_age",
    "init",
    "init_items",
    "load",
    "merge",
    "metrics",
    "nbytes",
    "next_index",
    "num_minibatches",
    "priorities",
    "push_frame",
    "read_next",
    "recent_obs",
    "reset_default_priority",
    "resize",
    "sample",
    "sample_each",
    "sample_episodes",
    "sample_hindsight",
    "sample_items",
    "sample_mixture",
    "sample_sequences",
    "save",
    "sequence_priority",
    "set_alpha",
    "size",
    "stats",
    "summarize",
    "update_extras",
    "update_mixture",
    "update_priorities",
    "update_rewards",
]
