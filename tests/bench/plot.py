"""The docs' plot: cache hits a second by the number of clients."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter


def draw(curves, file):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for curve, marker in zip(curves, "os"):
        counts, rates = list(curve.rates), curve.rates.values()
        (line,) = axes.plot(
            counts, [rate.median for rate in rates], marker=marker, label=curve.name
        )
        low, high = ([pick(rate.values) for rate in rates] for pick in (min, max))
        axes.fill_between(counts, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="Connected clients", ylabel="Cache hits a second", ylim=0)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="upper left", frameon=False)
    # Text stays text, which keeps an SVG small.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ibacm"}):
        figure.savefig(file, metadata={"Date": None})
