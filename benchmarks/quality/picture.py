"""Quality against memory, with a panel for each log."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure

LINES = {
    "spilling": ("evictd, spilling to disk", "#009E73", "-", "D"),
    "loss, int8": ("evictd, int8", "#56B4E9", "-", "s"),
    "loss": ("evictd, float32", "#0072B2", "-", "o"),
    "MCH, float16": ("MCH, float16", "#E69F00", "--", "s"),
    "MCH": ("MCH, float32", "#D55E00", "--", "o"),
}


def draw(logs, path):
    """`logs` has each one's AUC without a limit, and by fraction of memory each method's AUCs."""
    figure = Figure(figsize=(3.2 * len(logs), 3.5), layout="constrained")
    for axes, (name, (unlimited, aucs)) in zip(
        figure.subplots(1, len(logs), squeeze=False)[0], logs.items(), strict=True
    ):
        axes.axhline(unlimited, color="black", linewidth=0.8, linestyle=":", label="no limit", zorder=3)
        for method, (label, colour, style, marker) in LINES.items():
            means = [np.mean(at[method]) for at in aucs.values()]
            axes.plot(list(aucs), means, style, color=colour, marker=marker, markersize=4, label=label)
        axes.set(title=name, xscale="log", xlabel="memory, of what all IDs take")
        axes.set_xticks(list(aucs), [f"{fraction:.0%}" for fraction in aucs])
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high - 0.04), high)  # Or noise would look like a difference.
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("AUC")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=6,
        frameon=False,
        fontsize=9,
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "evictd"}):
        figure.savefig(path, metadata={"Date": None})
