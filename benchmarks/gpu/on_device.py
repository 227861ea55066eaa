"""Runs the checks that need a real GPU, in parts of under five minutes each.

Each part is a subprocess whose complete output goes to LOG_DIRECTORY/PART.log. Untimed parts run
concurrently. Timed parts follow, one at a time. The exit status is 1 if any part fails.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PYTEST_MARKERS = {"tests": "not slow", "slow-tests": "slow"}
UNTIMED_PARTS = (*PYTEST_MARKERS, "correctness", "training")
TIMED_PARTS = ("prioritised", "uniform", "vmap", "determinism", "throughput")
SUMMARY_PREFIXES, MAX_SUMMARY_LINES = ("PASSED", "FAILED", "ERROR", "TIMED", "="), 15


def make_command(part, args):
    if part in PYTEST_MARKERS:
        options = ["-v", "-rfE", "--tb=short", "-n", str(args.workers), "--dist", "worksteal"]
        return [sys.executable, "-m", "pytest", *options, "-m", PYTEST_MARKERS[part]]
    module = "timings" if part in TIMED_PARTS else "checks"
    return [sys.executable, "-m", f"benchmarks.gpu.{module}", part, *["--tiny"] * args.tiny]


def run_part(part, args, environment):
    """Runs one part to completion or to its timeout. Returns whether it passed, and a summary."""
    start, summary = time.perf_counter(), []
    process = subprocess.Popen(
        make_command(part, args),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )
    # On SIGINT pytest still prints the failures so far. SIGKILL ends a blocked process.
    timers = [
        threading.Timer(args.timeout + delay, os.killpg, (process.pid, signal_number))
        for delay, signal_number in ((0, signal.SIGINT), (15, signal.SIGKILL))
    ]
    for timer in timers:
        timer.daemon = True
        timer.start()
    with process, open(args.log_directory / f"{part}.log", "w", buffering=1) as log:
        for line in process.stdout:
            log.write(line)
            if part not in PYTEST_MARKERS:
                print(line, end="", flush=True)
            if line.startswith(SUMMARY_PREFIXES):
                summary.append(line.strip("= \n")[:200])
    for timer in timers:
        timer.cancel()
    seconds, has_passed = time.perf_counter() - start, process.returncode == 0
    status = "passed" if has_passed else "TIMED OUT" if seconds >= args.timeout else "FAILED"
    lines = [f"{part}: {status} after {seconds:.0f} s", *summary[-MAX_SUMMARY_LINES:]]
    return has_passed, "\n  ".join(lines)


def main():
    parts = (*UNTIMED_PARTS, *TIMED_PARTS)
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.on_device", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="parts to run")
    parser.add_argument("--log-directory", type=Path, default="runs/gpu", help="for the logs")
    parser.add_argument("--timeout", type=float, default=280, help="seconds per part")
    default_workers = max((os.cpu_count() or 1) - 3, 1)
    parser.add_argument("--workers", type=int, default=default_workers, help="pytest processes")
    parser.add_argument("--tiny", action="store_true", help="smoke test: tiny sizes, any device")
    args = parser.parse_args()
    args.log_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache_directory, ThreadPoolExecutor(len(parts)) as pool:
        environment = {
            "JAX_COMPILATION_CACHE_DIR": cache_directory,  # The processes share many programs.
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            **os.environ,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The processes share the GPU.
            "PYTHONUNBUFFERED": "1",
        }
        if not args.tiny:  # JAX then raises an error without a GPU, instead of using the CPU.
            environment["JAX_PLATFORMS"] = "cuda,cpu"
        untimed_parts = [part for part in args.only if part in UNTIMED_PARTS]
        results = list(pool.map(lambda part: run_part(part, args, environment), untimed_parts))
        results += [run_part(part, args, environment) for part in args.only if part in TIMED_PARTS]
    print("\n## Summary", *(summary for _, summary in results), sep="\n")
    sys.exit(not all(has_passed for has_passed, _ in results))


if __name__ == "__main__":
    main()
