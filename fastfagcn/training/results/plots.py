"""Pictures of an explanation. They use no global pyplot state, and so need no display."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import font_manager, rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fastfagcn.training.metrics import METRIC_NAMES
from fastfagcn.training.results.explain import Explanation, split_by_class

BLUE, ORANGE, GREY = "#2166ac", "#d6604d", "#777777"
STYLE = {
    "figure.constrained_layout.use": True,
    "figure.dpi": 140,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "legend.frameon": False,
}
# Names come from users' files, and a dollar sign in one must not start a formula.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_PANELS, _MOST_CLASSES, _MOST_NUMBERED_CLASSES, _LONGEST_NAME = 6, 50, 12, 24


def plot_explanation(explanation: Explanation) -> dict[str, Figure]:
    """matplotlib figures by name.

    Every model has `training`. One that learns edge weights has `class_map` too, and either `coefficients`
    (FAGCN and GAT) or `edges` and `homophily` (SATA).
    """
    plots = {}
    if explanation.added is not None:
        plots = {"edges": _edges, "homophily": _homophily, "class_map": _class_map}
    elif explanation.edges is not None:
        plots = {"coefficients": _coefficients, "class_map": _class_map}
    with rc_context(STYLE):  # type: ignore[arg-type]
        return {name: plot(explanation) for name, plot in {**plots, "training": _training}.items()}


def _label(name: object) -> str:
    """Characters that the configured fonts lack are spelled out, since they would all be drawn as boxes."""
    families = (font_manager.FontProperties(family=[family]) for family in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]

    def is_drawable(character: str) -> bool:
        return character.isprintable() and any(font.get_char_index(ord(character)) for font in fonts)

    text = "".join(character if is_drawable(character) else ascii(character)[1:-1] for character in str(name))
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def _figure(
    explanation: Explanation, title: str, width: float, height: float, by_class: bool = True
) -> Figure:
    figure = Figure(figsize=(width, height))
    note = " (predicted classes)" if by_class and explanation.classes_are_predicted else ""
    figure.suptitle(f"{_label(explanation.name)}: {title}{note}", **_LITERAL)
    return figure


def _histograms(axes: Axes, edges: pd.DataFrame, column: str, low: float, high: float, shares: bool) -> None:
    """With `shares`, each kind of edge sums to 1, so that the rarer kind stays visible."""
    kinds = ("same class", "different classes")
    for values, kind, colour in zip(split_by_class(edges, column), kinds, (BLUE, ORANGE), strict=True):
        counts, bounds = np.histogram(values.astype(float).clip(low, high), 40, (low, high))
        heights = counts / max(len(values), 1) if shares else counts
        axes.stairs(heights, bounds, fill=True, alpha=0.35, color=colour, label=f"{kind} ({len(values):,})")
        axes.stairs(heights, bounds, color=colour)
    axes.set_ymargin(0.25)  # room for a legend
    axes.set_ylim(bottom=0)
    if shares:
        axes.set_yticks([tick for tick in axes.get_yticks() if tick <= min(axes.get_ylim()[1], 1.001)])
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _legend_below(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)


def _coefficients(explanation: Explanation) -> Figure:
    edges, values = explanation.learned()
    layers = [name for name in edges if name.startswith("layer_")]
    if len(layers) > _MOST_PANELS:
        layers = [layers[round(place)] for place in np.linspace(0, len(layers) - 1, _MOST_PANELS)]
    columns = min(len(layers), 2)
    rows = -(-len(layers) // columns)
    figure = _figure(explanation, values.title, 4.2 * columns + 2, 2.8 * rows + 1)
    for place, layer in enumerate(layers, start=1):
        axes = figure.add_subplot(rows, columns, place)
        _histograms(axes, edges, layer, values.lowest, 1, shares=True)
        axes.axvline(0, color=GREY, linewidth=0.8, linestyle=":")
        axes.set(title=layer.replace("_", " "), xlabel=values.axis)
        axes.set_ylabel("share of the edges")
    _legend_below(figure, axes)
    return figure


def _edges(explanation: Explanation) -> Figure:
    (edges, values), added = explanation.learned(), explanation.added
    figure = _figure(explanation, values.title, 10.4, 4)
    kept_axes, added_axes = figure.subplots(1, 2)
    assert added is not None
    _histograms(kept_axes, edges, values.column, values.lowest, 1, shares=True)
    kept_axes.set(xlabel=values.axis, ylabel="share of the edges")
    kept_axes.set_title(f"{(edges[values.column] == 0).sum():,} of {len(edges):,} edges pruned to zero")
    kept_axes.legend()
    added_axes.set_title(
        f"the {len(added):,} strongest added edges" if len(added) else "no added edges listed"
    )
    if len(added):
        low, high = float(added["added_weight"].min()), float(added["added_weight"].max())
        _histograms(added_axes, added, "added_weight", min(low, 0.99 * high), high, shares=False)
        added_axes.set(xlabel="added weight", ylabel="edges")
        added_axes.xaxis.set_major_locator(MaxNLocator(5))
        added_axes.legend()
    else:
        added_axes.set_axis_off()
    return figure


def _homophily(explanation: Explanation) -> Figure:
    figure = _figure(explanation, "homophily before and after", 6.4, 4)
    axes, summary = figure.subplots(), explanation.summary()
    stages = {
        "": "as given",
        "_kept": "after pruning",
        "_added": "strongest added\nedges alone",
        "_after": "after both",
    }
    shown = {name: value for key, name in stages.items() if (value := summary[f"homophily{key}"]) is not None}
    colours = [GREY if name == stages[""] else BLUE for name in shown]
    axes.bar_label(axes.bar(list(shown), list(shown.values()), 0.6, color=colours), fmt="%.3f", padding=2)
    axes.set(ylim=(0, 1.08), ylabel="share of edge weight within a class")
    return figure


def _class_map(explanation: Explanation) -> Figure:
    edges, values = explanation.learned()
    sizes = edges["target_class"].value_counts(sort=False)
    classes = sizes.index[sizes.index.isin(sizes.nlargest(_MOST_CLASSES).index)]
    means = explanation.class_map(classes).to_numpy(float)
    what = f"mean {values.column.replace('_', ' ')}"
    side = min(4 + 0.3 * len(classes), 12)
    subset = f", {len(classes)} of {len(sizes)} classes" if len(classes) < len(sizes) else ""
    figure = _figure(explanation, f"{what} by class{subset}", side + 1.6, side)
    axes = figure.subplots()
    limit = np.abs(np.nan_to_num(means)).max(initial=1e-6)
    colours, low = ("RdBu", -limit) if values.lowest < 0 else ("Blues", 0)
    figure.colorbar(axes.imshow(means, cmap=colours, vmin=low, vmax=limit), label=what, shrink=0.8)
    names = [_label(name) for name in classes]
    slanted: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) > 3 else {}
    )
    axes.set_xticks(range(len(names)), names, **slanted, **_LITERAL)
    axes.set_yticks(range(len(names)), names, **_LITERAL)
    axes.set(xlabel="class of the source", ylabel="class of the target", facecolor="#dddddd")
    if len(classes) <= _MOST_NUMBERED_CLASSES:
        for (row, column), mean in np.ndenumerate(means):
            colour = "white" if abs(mean) > 0.6 * limit else "black"
            text = "–" if np.isnan(mean) else f"{mean:.2f}"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=9)
    return figure


def _training(explanation: Explanation) -> Figure:
    figure = _figure(explanation, "training", 10.4, 3.8, by_class=False)
    loss_axes, score_axes = figure.subplots(1, 2)
    history = explanation.history
    marker = "." if len(history) < 20 else ""
    loss_axes.plot(history["epoch"], history["train_loss"], marker=marker, color=GREY, label="training")
    for axes, column in ((loss_axes, "val_loss"), (score_axes, "val")):
        axes.plot(history["epoch"], history[column], marker=marker, color=BLUE, label="validation")
        axes.axvline(explanation.best_epoch, color=ORANGE, linestyle="--", linewidth=1, label="best epoch")
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss_axes.set_ylabel("loss")
    score_axes.set_ylabel(METRIC_NAMES[explanation.metric])
    score_axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend_below(figure, loss_axes)
    return figure
