"""What the figures of docs/accuracy.md share."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastfagcn.training.results.plots import STYLE


def styled() -> AbstractContextManager[None]:
    """Figures made in this context look like those of `fastfagcn explain`."""
    return rc_context(cast(Any, STYLE))


def plot_mean(axes: Axes, places: list, scores: np.ndarray, name: str, colour: str, marker: str) -> None:
    """A line with a band of one standard error. `scores` is (places, runs)."""
    mean, error = scores.mean(axis=1), scores.std(axis=1) / np.sqrt(scores.shape[1])
    axes.plot(places, mean, marker=marker, markersize=4, color=colour, label=name)
    axes.fill_between(places, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)


def save(figure: Figure, picture: Path) -> None:
    """With fixed ids and no date, so that the same results give the same file."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": picture.stem}):
        figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)
