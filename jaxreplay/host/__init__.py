"""`HostBuffer`, a thread-safe handle on one state, for loops in Python.

Dispatching a jitted function costs more than adding one step, so writes are deferred and run
together with the next read. Calls of one function with the same argument shapes and dtypes have
one *call signature*, and share their compiled code.

- `handle`: the public methods.
- `calls`: validates and copies a call's arguments, in the calling thread.
- `worker`: the commit protocol, and the thread that applies committed calls.
- `engine`: owns the state, and runs writes and reads on it.
- `programs`: call signatures, and their compiled programs.
- `prefetch`: the random keys, and batches that are drawn ahead.
- `limiter`: the ratio of sampled to added steps.
- `storage`, `disk`: the protocol for observations outside the state, and its memory-mapped files.
"""

from jaxreplay.host.handle import HostBuffer
from jaxreplay.host.limiter import RateLimit
from jaxreplay.host.worker import ClosedError

__all__ = ["ClosedError", "HostBuffer", "RateLimit"]
