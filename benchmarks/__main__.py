"""Times jaxreplay and its peers, prints the tables and plots the speedups."""

import argparse
import gc
import inspect
import pkgutil

import jax

from benchmarks import report

# Each function yields the rows of a table, and its docstring is the title. Modules are imported on
# demand, since some need optional dependencies.
SECTIONS = {
    "prioritised": "table:time_prioritised",
    "uniform": "table:time_uniform",
    "large": "table:time_large_buffers",
    "loop": "table:time_python_loop",
    "vmap": "table:time_vmap",
    "chunks": "table:time_chunks",
    "sequences": "table:time_sequences",
    "stacks": "table:time_frame_stacks",
    "training": "train_step:time_training_step",
    "networks": "networks:time_updates",
    "compiling": "table:time_compilation",
    "bulk": "bulk:time_bulk_operations",
    "untuned": "table:time_random_sizes",
    "workers": "streams:time_single_environment_add",
    "bools": "streams:time_bool_observations",
    "reshaping": "bulk:time_resizing",
    "leaves": "features:time_first_calls",
    "handle": "host:measure_handle",
    "prefetching": "host:measure_prefetch",
    "threads": "host:measure_threads",
    "disk": "host:measure_disk",
    "features": "features:time_features",
    "helpers": "functions:time_functions",
    "offline": "offline:time_offline_data",
    "buffers": "features:time_buffer_counts",
    "shards": "features:time_sharded_cycle",
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="sections")
    parser.add_argument("--chart", default="benchmarks.png", help="output path of the chart")
    parser.add_argument("--seed", type=int, default=0, help="first seed of the random sizes")
    parser.add_argument("--random", type=int, default=16, help="number of random sizes")
    parser.add_argument("--no-cpprb", action="store_true", help="omit it from the cycle tables")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    if {"compiling", "leaves"} & set(args.only):  # These time compilation.
        jax.config.update("jax_enable_compilation_cache", False)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
    options = {
        "first_seed": args.seed,
        "row_count": args.random,
        "with_cpprb": not args.no_cpprb and jax.default_backend() == "cpu",
    }
    tables = {}
    for name in args.only:
        section = pkgutil.resolve_name(f"benchmarks.{SECTIONS[name]}")
        rows = section(**{x: options[x] for x in inspect.signature(section).parameters})
        tables[section.__doc__] = report.print_table(section.__doc__, rows)
        gc.collect()
    report.save_chart(tables, args.chart)


if __name__ == "__main__":
    main()
