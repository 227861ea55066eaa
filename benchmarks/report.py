"""Prints rows of timings as Markdown tables, and plots the speedups.

A row is a dict: "workload" is its label and "seconds" maps each contender's name to its time.
"bytes" and "settings" are optional, and also map names. "is_part" marks a partial timing.
"""

import statistics

SUBJECT, PEERS = "jaxreplay", ("hand-written", "flashbax", "cpprb")
FASTEST_PEER = "fastest peer"


def format_duration(seconds):
    unit, scale = ("s", 1) if seconds >= 0.5 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def compute_speedups(row):
    """Returns each other contender's time over jaxreplay's, and the minimum over the peers."""
    seconds = row["seconds"]
    if SUBJECT not in seconds:
        return {}
    speedups = {name: x / seconds[SUBJECT] for name, x in seconds.items() if name != SUBJECT}
    if peer_speedups := [speedups[name] for name in PEERS if name in speedups]:
        speedups[FASTEST_PEER] = min(peer_speedups)
    return speedups


def summarize_speedups(rows):
    """Returns the geometric mean and the minimum of the speedups over each peer in all rows."""
    speedups, summary = [compute_speedups(row) for row in rows], {}
    for name in (FASTEST_PEER, *PEERS):
        if rows and all(name in row for row in speedups):
            values = [row[name] for row in speedups]
            summary[name] = f"{statistics.geometric_mean(values):.2f}x ({min(values):.2f}x)"
    return summary


def _format_cells(row):
    speedups, cells = compute_speedups(row), {}
    for name, seconds in row["seconds"].items():
        suffix = f" ({speedups[name]:.2f}x)" if name in speedups else ""
        cells[name] = format_duration(seconds) + suffix
    if FASTEST_PEER in speedups:
        cells = {FASTEST_PEER: f"**{speedups[FASTEST_PEER]:.2f}x**"} | cells
    if sizes := [size for name, size in row.get("bytes", {}).items() if name in (SUBJECT, *PEERS)]:
        cells["memory, MB"] = " / ".join(f"{size / 1e6:,.1f}" for size in sizes)
    if settings := row.get("settings"):
        cells["fastest settings"] = "; ".join(settings.values())
    return cells


def print_line(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(columns):
    print()
    print_line(["", *columns])
    print_line(["---"] * (len(columns) + 1))


def print_table(title, rows):
    """Prints each row as soon as the iterable `rows` yields it, and returns them as a list.

    A time is followed by its ratio to jaxreplay's, which is above 1 if jaxreplay is faster.
    """
    print(f"\n### {title}", flush=True)
    printed_rows, columns = [], []
    for row in rows:
        cells = _format_cells(row)
        if not cells.keys() <= set(columns):
            print_header(columns := list(cells))
        print_line([row["workload"], *(cells.get(name, "") for name in columns)])
        printed_rows.append(row)
    is_comparable = len(printed_rows) > 1 and not any(row.get("is_part") for row in printed_rows)
    if is_comparable and (summary := summarize_speedups(printed_rows)):
        print_line(["geometric mean (worst)", *(summary.get(name, "") for name in columns)])
    return printed_rows


def save_chart(tables, path):
    """Plots the speedup over each peer, for the rows of `tables` (title to rows) that have one."""
    from matplotlib.figure import Figure

    labels, points = [], {peer: [] for peer in PEERS}
    for title, rows in tables.items():
        rows = [row for row in rows if FASTEST_PEER in compute_speedups(row)]
        labels += [title.replace("`", "")] if rows else []
        for row in rows:
            for peer in set(PEERS) & set(row["seconds"]):
                points[peer].append((compute_speedups(row)[peer], len(labels)))
            labels.append(row["workload"])
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for (peer, coordinates), marker in zip(points.items(), "^os", strict=True):
        if coordinates:
            axes.scatter(*zip(*coordinates, strict=True), label=peer, marker=marker, zorder=3)
    axes.set(xscale="log", xlabel="jaxreplay's speedup over the peer", ylim=(len(labels), -1))
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    for label in axes.get_yticklabels():
        if any(label.get_text() == title.replace("`", "") for title in tables):
            label.set_fontweight("bold")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{x}x" for x in ticks])
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="black", linewidth=1, linestyle=":")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", handles=axes.collections)
    figure.savefig(path, dpi=100)
