"""Every call is atomic under interrupts, signal handlers, failed allocations and forks."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.host import engine, programs, storage
from tests.host.counting import CAPACITY, ENV_COUNT, assert_rows_consistent, make_buffer, make_step

ROOT = Path(__file__).parent.parent.parent
WRITES = ["add", "add_chunk", "update_priorities", "update_extras", "update_rewards"]
WRITES += ["end_episodes", "set_alpha", "reset_default_priority"]
READS = ["sample", "sample_sequences", "get", "size", "stats", "state"]
# `save` and `load` are slow, and `clear` keeps the buffer small, so they are chosen less often.
METHODS = 4 * (WRITES + READS) + ["clear", "save", "load"]


def to_bytes(state):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(state)]


@contextlib.contextmanager
def interrupt_at_opcode(handler, opcode_index):
    """Calls `handler` before one opcode of this thread. Yields a list with the opcode count."""
    counter = [0]

    def trace_opcodes(frame, event, arg):
        frame.f_trace_opcodes = True
        counter[0] += event == "opcode"
        if event == "opcode" and counter[0] == opcode_index:
            handler()
        return trace_opcodes

    previous = sys.gettrace()
    sys.settrace(trace_opcodes)
    try:
        yield counter
    finally:
        sys.settrace(previous)


@contextlib.contextmanager
def interrupt_after_delay(handler, seconds):
    """Calls `handler` from a real signal, which can also arrive while the thread is blocked."""
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, previous)


class InterruptedHistory:
    """Makes the same calls on a handle, with interrupts, and through the pure functions."""

    def __init__(self, buffer, directory):
        self.buffer, self.directory, self.rng = buffer, directory, np.random.default_rng(0)
        self.expected = replay.init(make_step(0, 0), CAPACITY, num_envs=ENV_COUNT)
        self.step_number = self.interrupt_count = 0
        self.opcode_counts, self.outcomes = {}, set()
        self.add_step()
        self.index = buffer.sample(8).index
        buffer.save(directory / "initial")
        self.initial = replay.load(directory / "initial")

    def make_next_step(self):
        self.step_number += 1
        return make_step(0, self.step_number)

    def add_step(self):
        self.buffer.add(step := self.make_next_step(), env=0)
        self.expected = replay.add(self.expected, step, env=0)

    def prepare_call(self, method):
        """Returns a function that makes the call, and the state that should result."""
        buffer, values = self.buffer, self.rng.random(8, np.float32)
        match method:
            case "state":
                return lambda: buffer.state, self.expected
            case "save":
                return lambda: buffer.save(self.directory / "saved", overwrite=True), self.expected
            case "load":
                return lambda: buffer.load(self.directory / "initial"), self.initial
            case "add_chunk":
                chunk = jax.tree.map(
                    lambda *x: np.stack(x), self.make_next_step(), self.make_next_step()
                )
                return lambda: buffer.add(chunk, env=0), replay.add(self.expected, chunk, env=0)
            case "add":
                step = self.make_next_step()
                return lambda: buffer.add(step, env=0), replay.add(self.expected, step, env=0)
        args = {"sample": (8,), "sample_sequences": (8, 2), "get": (self.index,)}.get(method, ())
        if method.startswith("update"):
            args = self.index, values
        elif method == "set_alpha":
            args = (float(values[0]),)
        after = self.expected if method in READS else getattr(replay, method)(self.expected, *args)
        return lambda: getattr(buffer, method)(*args), after

    def run_interrupted_call(self, method):
        self.add_step()  # This write is still pending when the interrupt arrives.
        call, after = self.prepare_call(method)
        candidates, snapshots = [to_bytes(self.expected), to_bytes(after)], []
        action = self.rng.choice(["raise", "read", "save"], p=[0.8, 0.19, 0.01])

        def handle_interrupt():
            self.interrupt_count += 1
            if action == "raise":
                raise KeyboardInterrupt
            if action == "read":
                snapshots.append(self.buffer.state)
            else:
                self.buffer.save(path := self.directory / "preempted", overwrite=True)
                snapshots.append(replay.load(path))

        is_complete = False
        with contextlib.suppress(KeyboardInterrupt):
            if method not in self.opcode_counts:
                call_context = interrupt_at_opcode(handle_interrupt, 0)
            elif self.rng.random() < 0.3:
                call_context = interrupt_after_delay(handle_interrupt, self.rng.uniform(1e-6, 5e-4))
            else:
                opcode_index = self.rng.integers(1, self.opcode_counts[method])
                call_context = interrupt_at_opcode(handle_interrupt, opcode_index)
            with call_context as counter:
                call()
                is_complete = True
            if counter:
                self.opcode_counts[method] = counter[0]

        actual = to_bytes(self.buffer.state)
        assert actual in candidates[is_complete:], method
        for snapshot in snapshots:
            if action == "read":
                assert to_bytes(snapshot) in candidates, method
            else:  # A checkpoint does not store unused slots and trees bit for bit.
                steps = [to_bytes(replay.contents(x)) for x in (snapshot, self.expected, after)]
                assert steps[0] in steps[1:], method
        if not is_complete and candidates[0] != candidates[1]:
            self.outcomes.add((method, actual == candidates[1]))
        self.expected = after if actual == candidates[1] else self.expected

    def check_sample(self):
        batch = self.buffer.sample(8)
        if batch.valid.any():
            assert_rows_consistent(batch, env=0)
        self.index = batch.index


@pytest.mark.slow_except("True-2-False")
@pytest.mark.filterwarnings("ignore::UserWarning")  # The interrupted episodes look like misuse.
@pytest.mark.parametrize(
    ("on_disk", "prefetch", "is_limited"), [(False, 0, False), (True, 2, False), (False, 2, True)]
)
def test_an_interrupted_call_happens_completely_or_not_at_all(
    tmp_path, monkeypatch, on_disk, prefetch, is_limited
):
    monkeypatch.setattr(engine, "_FUSION_THRESHOLD", np.inf)  # This saves compilations.
    limit = replay.RateLimit(1, tolerance=1e9, timeout=60) if is_limited else None
    directory = tmp_path / "frames" if on_disk else None
    with make_buffer(prefetch=prefetch, directory=directory, rate_limit=limit) as buffer:
        history = InterruptedHistory(buffer, tmp_path)
        while history.interrupt_count < (200 if is_limited else 500):
            history.run_interrupted_call(history.rng.choice(METHODS))
            history.add_step()
            history.check_sample()
    for happened in (False, True):  # The interrupts came both before and after the commit.
        assert len({method for method, x in history.outcomes if x == happened}) >= 3


def test_the_rate_limit_counts_an_interrupted_add_only_if_it_happened():
    limit = replay.RateLimit(1, min_size=CAPACITY, timeout=0)
    buffer, step = make_buffer(1, rate_limit=limit), make_step(0, 0)

    def raise_interrupt():
        raise KeyboardInterrupt

    with interrupt_at_opcode(raise_interrupt, 0) as counter:
        buffer.add(step, env=0)
    for opcode_index in range(counter[0], 0, -3):
        with contextlib.suppress(KeyboardInterrupt):  # noqa: SIM117
            with interrupt_at_opcode(raise_interrupt, opcode_index):
                buffer.add(step, env=0)
    assert 2 < len(buffer) < counter[0] // 3
    with pytest.raises(TimeoutError, match=f": {len(buffer)} of min_size"):
        buffer.sample(8)


def test_an_interrupted_close_can_be_repeated(tmp_path):
    def raise_interrupt():
        raise KeyboardInterrupt

    for opcode_index in range(1, 200, 8):
        buffer = make_buffer(directory=tmp_path)
        with contextlib.suppress(KeyboardInterrupt):  # noqa: SIM117
            with interrupt_at_opcode(raise_interrupt, opcode_index):
                buffer.close()
        buffer.close()
        assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_batch_too_large_to_allocate_raises_and_changes_nothing(prefetch):
    frame = np.zeros(2**22, np.uint8)
    limit = replay.RateLimit(1, timeout=0)
    state = replay.init_items(frame, 2)
    buffer = replay.HostBuffer.from_state(state, prefetch=prefetch, rate_limit=limit)
    buffer.add(frame + 1)
    with pytest.raises(ValueError, match="Lower batch_size"):
        buffer.sample_items(2**22)  # 16 TiB.
    assert len(buffer) == 1 and (buffer.sample_items(1).item == 1).all()


@pytest.mark.slow
def test_a_read_that_fails_while_it_runs_loses_no_write_and_no_key(monkeypatch):
    def raise_error(x):
        raise RuntimeError("callback failed")

    def compute_reward(step):
        return jax.pure_callback(raise_error, step.reward, step.reward, vmap_method="expand_dims")

    monkeypatch.setattr(engine, "_FUSION_THRESHOLD", 0)
    goals = replay.Goals(lambda x: x[1], lambda x, goal: x.at[0].set(goal), compute_reward)
    buffer, reference = make_buffer(5), make_buffer(5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="callback failed"):
        buffer.sample_hindsight(8, goals)
    assert len(buffer) == len(reference) == 5
    assert to_bytes(buffer.sample(8)) == to_bytes(reference.sample(8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name"), [(programs, "probe_allocation"), (storage, "write_observations")]
)
def test_writes_survive_a_failed_allocation(tmp_path, monkeypatch, module, name):
    def raise_memory_error(*args):
        raise MemoryError

    buffer = make_buffer(5, directory=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(module, name, raise_memory_error)
        for call in (lambda: buffer.sample(8), buffer.clear):
            with pytest.raises(MemoryError):
                call()
    steps = replay.contents(buffer.state)
    assert_rows_consistent(steps)
    assert steps.action.tolist() == list(range(5))


def test_a_large_add_that_cannot_allocate_raises_at_its_call(monkeypatch):
    def raise_memory_error(size):
        raise MemoryError

    frame = np.zeros(2**24, np.uint8)
    buffer = replay.HostBuffer.from_state(replay.init_items(frame, 2), donate=True)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(programs, "probe_allocation", raise_memory_error)
        buffer.add(frame)
    assert len(buffer) == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_raises_and_leaves_the_parent_intact(tmp_path):
    buffer = make_buffer(3, directory=tmp_path, prefetch=2)
    index = buffer.sample(8).index
    calls = [lambda: buffer.add(make_step(1, 0), env=0), lambda: buffer.sample(8), buffer.size]
    calls += [lambda: buffer.update_priorities(index, np.float32(1)), buffer.clear]
    if not (pid := os.fork()):
        status = 1
        try:
            signal.alarm(60)
            for call in calls:
                with pytest.raises(RuntimeError, match="forked process"):
                    call()
            buffer.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    with pytest.raises(BlockingIOError):
        make_buffer(directory=tmp_path)
    assert len(buffer) == 3
    assert_rows_consistent(buffer.sample(8))


def test_a_sigterm_handler_and_an_exit_handler_can_save(tmp_path):
    script = """if True:
        import atexit, os, signal, sys, threading
        import jax  # Its own exit handler, which shuts the devices down, must run last.
        atexit.register(lambda: buffer.save(sys.argv[1] + "/exit"))
        from tests.host.counting import make_buffer, make_step
        buffer = make_buffer(1)
        buffer.sample(8)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(buffer.save(sys.argv[1] + "/signal")))
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGTERM]).start()
        for number in range(1, 500):
            buffer.add(make_step(0, number), env=0)
            buffer.sample(8)
        signal.pause()
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True, timeout=300)
    steps, at_exit = (replay.contents(replay.load(tmp_path / x)) for x in ("signal", "exit"))
    assert_rows_consistent(steps)
    assert steps.action.tolist() == at_exit.action.tolist() == list(range(len(steps.action)))
