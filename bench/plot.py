"""Draws the results that `python -m bench --json FILE` wrote.

python -m bench.plot sweep FILE sweep.svg     from a run with --set sweep
python -m bench.plot memory FILE memory.svg   from a run with the loss's rows, on CUDA
python -m bench.plot ratios FILE... ratios.svg   from any runs of operators
python -m bench.plot models FILE... models.svg   from runs of whole models
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

Results = list[dict[str, Any]]

# A label, a colour and a marker for each contender, in the order of drawing.
STYLES = {
    "eager": ("PyTorch eager", "#8c8c8c", "s"),
    "compile": ("torch.compile", "#e69f00", "D"),
    "liger": ("Liger", "#009e73", "^"),
    "cce": ("Cut Cross Entropy", "#cc79a7", "v"),
    "cce-exact": ("Cut Cross Entropy, unfiltered", "#d55e00", "P"),
    "epifuse": ("epifuse", "#0072b2", "o"),
}


def _draw_sweep_panel(panel: Any, rows: Results) -> None:
    """The extent that varies is the last one of each shape."""
    for name, (label, color, marker) in STYLES.items():
        points = sorted(
            (row["shape"][-1], 100 * row["seconds"]["copy"] / row["seconds"][name])
            for row in rows
            if {"copy", name} <= row["seconds"].keys()
        )
        if points:
            line = "" if len(points) < len(rows) / 2 else "-"  # a sample is not joined up
            style = {"color": color, "marker": marker, "markersize": 3, "linewidth": 1}
            panel.plot(*zip(*points, strict=True), linestyle=line, label=label, **style)
    panel.set_xscale("log", base=2)
    panel.axhline(100, color="black", linewidth=0.5)


def draw_sweep(figure: Figure, rows: Results) -> None:
    rows = [row for row in rows if row["operator"] in ("softmax", "softmax_backward")]
    if not rows:
        raise SystemExit("there is no row of softmax")
    grid = figure.subplots(2, 2, sharex="col", sharey=True)
    for panels, operator in zip(grid, ("softmax", "softmax_backward"), strict=True):
        for panel, rank in zip(panels, (2, 3), strict=True):
            chosen = [r for r in rows if r["operator"] == operator and len(r["shape"]) == rank]
            _draw_sweep_panel(panel, chosen)
            panel.set_title(
                f"{operator.replace('_', ' ')}, {'last' if rank == 2 else 'middle'} axis"
            )
        panels[0].set_ylabel("% of a copy's speed")
    grid[0][0].set_ylim(bottom=0)
    grid[1][0].set_xlabel("row length")
    grid[1][1].set_xlabel("inner extent")


def draw_memory(figure: Figure, rows: Results) -> None:
    """A panel for each shape that a peer ran on. Ours has a point for each workspace limit."""
    rows = [
        row
        for row in rows
        if row["operator"] == "linear_cross_entropy_step"
        and row["peak_bytes"]
        and row["options"].keys() <= {"limit"}
    ]
    shapes = [row["shape"] for row in rows if len(row["peak_bytes"]) > 1 and not row["options"]]
    if not shapes:
        raise SystemExit("there is no row of linear_cross_entropy_step with peak memory")
    for index, shape in enumerate(shapes):
        panel = figure.add_subplot((len(shapes) + 1) // 2, 2, index + 1)
        for name, (label, color, marker) in STYLES.items():
            points = sorted(
                (max(1, row["peak_bytes"][name] / 2**20), row["seconds"][name] * 1e3)
                for row in rows
                if row["shape"] == shape and name in row["peak_bytes"]
            )
            if points:
                panel.plot(*zip(*points, strict=True), color=color, marker=marker, label=label)
        panel.set_xscale("log")
        panel.set_ylim(bottom=0)
        panel.set_title("{:,} tokens, {:,} classes, K = {:,}".format(*shape))
        panel.set_xlabel("peak MiB beyond inputs and gradients")
        panel.set_ylabel("ms for a step")


FAMILIES = {
    "linear, and its backward": ("linear", "linear_backward"),
    "linear + softmax": ("linear_softmax", "linear_exp"),
    "softmax and GLU": ("softmax", "softmax_backward", "glu", "glu_backward"),
    "gated layers": ("linear_gated", "gated_mlp_step"),
    "linear + cross-entropy": ("linear_cross_entropy", "linear_cross_entropy_step"),
    "attention": ("attention",),
    "norms and RoPE": tuple(
        name + way for name in ("rms_norm", "layer_norm", "rope") for way in ("", "_backward")
    ),
    "blocks": ("mlp_block_step", "attention_block_step"),
}


def draw_ratios(figure: Figure, rows: Results) -> None:
    """A dot for each row that a peer ran, on the line of its family."""
    figure.set_size_inches(8, 2.8)
    panel = figure.add_subplot()
    kinds = {True: ("main shapes", "#0072b2", -0.14), False: ("other shapes", "#e69f00", 0.14)}
    for marked, (label, color, offset) in kinds.items():
        points = [
            (row["ratio"], line + offset)
            for line, operators in enumerate(FAMILIES.values())
            for row in rows
            if row["operator"] in operators and row["ratio"] and not row["options"].get("general")
            if bool(row["verdicts"]) == marked
        ]
        if points:
            panel.plot(*zip(*points, strict=True), "o", color=color, alpha=0.6, ms=5, label=label)
    panel.axvline(1, color="black", linewidth=0.7)
    panel.set_xscale("log")
    panel.minorticks_off()
    ticks = [0.5, 0.7, 1, 1.5, 2, 3]
    panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panel.set_yticks(range(len(FAMILIES)), list(FAMILIES))
    panel.invert_yaxis()
    panel.set_xlabel("speed over the fastest peer")


PEERS = {
    "stock": "stock",
    "stock:layers": "torch.compile",
    "stock:whole": "torch.compile",
    "stock:replayed": "torch.compile",
    "liger": "Liger",
    "unsloth": "Unsloth",
}


def draw_models(figure: Figure, rows: Results) -> None:
    """A bar for each workload, from the line on which we are level with its best peer."""
    rows = [row for row in rows if row["ratio"]]
    figure.set_size_inches(9, 1.0 + 0.3 * len(rows))
    panel, ratios = figure.add_subplot(), [row["ratio"] for row in rows]
    colors = [STYLES["epifuse"][1] if ratio >= 1 else "#d55e00" for ratio in ratios]
    panel.barh(range(len(rows)), [ratio - 1 for ratio in ratios], 0.6, left=1, color=colors)
    for line, row in enumerate(rows):
        text = f"{row['ratio']:.2f} over {PEERS.get(row['best_peer'], row['best_peer'])}"
        place = (max(row["ratio"], 1), line)
        panel.annotate(text, place, (4, 0), textcoords="offset points", va="center")
    panel.axvline(1, color="black", linewidth=0.7)
    least, most = min(*ratios, 1), max(*ratios, 1.1)
    panel.set_xlim(least - 0.05, most + 0.6 * (most - least))
    panel.set_yticks(range(len(rows)), [row["title"] for row in rows])
    panel.invert_yaxis()
    panel.set_xlabel("speed of a patched model over the fastest peer's")


def main() -> None:
    plots = {
        "sweep": draw_sweep,
        "memory": draw_memory,
        "ratios": draw_ratios,
        "models": draw_models,
    }
    parser = argparse.ArgumentParser(
        prog="python -m bench.plot",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("plot", choices=plots)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path, help="its suffix gives the format")
    arguments = parser.parse_args()
    document, *others = (json.loads(path.read_text()) for path in arguments.results)
    document["rows"] += [row for other in others for row in other["rows"]]
    device = "cuda" if any(row["device"] == "cuda" for row in document["rows"]) else "cpu"

    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "epifuse"})
    figure = Figure(figsize=(9, 6), layout="constrained")
    plots[arguments.plot](figure, [row for row in document["rows"] if row["device"] == device])
    figure.suptitle(document["epifuse"]["devices"]["cuda:0" if device == "cuda" else "cpu"]["name"])
    legend = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
