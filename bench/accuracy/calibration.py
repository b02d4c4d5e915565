"""How far the default model's probabilities are from the rates among test nodes, on two-class graphs."""

import argparse
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import numpy as np

import fastfagcn as ff

from ..options import add_device_and_data
from .defaults import read_graph
from .tables import markdown_table

GRAPHS = ("tolokers", "minesweeper", "reddit_anomaly")
RUNS = 3


def calibration_error(probabilities: np.ndarray, is_true: np.ndarray, bins: int = 15) -> float:
    """The mean gap between the probability and the rate, over bins of equal width."""
    places = np.minimum((probabilities * bins).astype(int), bins - 1)
    return float(abs(np.bincount(places, probabilities - is_true)).sum() / len(is_true))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy.calibration", description=__doc__)
    add_device_and_data(parser.add_argument)
    options, rows = parser.parse_args(argv), []
    for graph in GRAPHS:
        dataset, figures = read_graph(options.data, graph), []
        assert dataset.y is not None
        with TemporaryDirectory() as folder:
            ff.train(dataset, runs=RUNS, out=folder, device=options.device)
            for run in range(RUNS):
                test = ff.predict(folder, dataset, run=run, device=options.device).query("split == 'test'")
                probabilities, y = test["p_1"].to_numpy(), dataset.y[test.index]
                figures.append((y.mean(), probabilities.mean(), calibration_error(probabilities, y)))
        rows.append([graph, *(f"{each:.3f}" for each in (*np.mean(figures, 0), np.max(figures, 0)[-1]))])
    print(markdown_table(["graph", "rate", "mean probability", "calibration error", "worst run"], rows))


if __name__ == "__main__":
    main()
