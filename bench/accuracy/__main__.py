"""Regenerates the tables and figures of docs/accuracy.md, or searches for the settings behind them."""

import argparse
import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from fastfagcn.training.ranks import choose_device
from fastfagcn.training.settings import PRESETS_FILE

from ..options import add_device_and_data, patterns, widths
from .depth import run_depth
from .edges import run_edges
from .jobs import Runner
from .search import ROUNDS, format_choices, search, write_choices
from .tables import PUBLISHED, format_tables, run_tables
from .two_class import run_two_class

STEPS = ("search", "table", "depth", "edges", "figure")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    add = parser.add_argument
    add(
        "steps",
        nargs="*",
        metavar="STEP",
        help=f"any of {', '.join(STEPS)}; figure is the two-class experiment (default: all but search)",
    )
    add("--model", type=patterns, metavar="NAME,...", help=f"only these of {', '.join(PUBLISHED)}")
    add("--graph", type=patterns, metavar="NAME,...", help="only these graphs, in this order")
    add("--runs", type=int, default=10, metavar="N", help="runs behind each figure (default: 10)")
    add("--rounds", type=widths, default=ROUNDS, metavar="N,...", help="runs in each round of the search")
    add("--adopt", action="store_true", help="make the search's choices the package's presets")
    add("--jobs", type=int, default=1, metavar="N", help="processes to run at once, with one thread each")
    add("--seconds", type=float, default=math.inf, metavar="S", help="stop then, and report what is done")
    add(
        "--out",
        type=Path,
        default=Path("results/accuracy"),
        metavar="FOLDER",
        help="runs logged here in runs.jsonl are reused, so delete that file after changing the code",
    )
    add_device_and_data(add)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(argv)
    steps = set(options.steps) or set(STEPS) - {"search"}
    models = options.model or list(PUBLISHED)
    if unknown := set(models) - set(PUBLISHED):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    cases = [
        (model, graph)
        for model in models
        for graph in options.graph or PUBLISHED[model]
        if graph in PUBLISHED[model]
    ]
    if unknown := (steps - set(STEPS)) | (set(options.graph or ()) - {graph for _, graph in cases}):
        parser.error(f"no such step or graph: {', '.join(sorted(unknown))}")
    for _, graph in cases if steps != {"figure"} else ():
        if not (options.data / f"{graph}.npz").exists():
            parser.error(f"{options.data} has no {graph}.npz; give --data or set FASTFAGCN_DATA")

    device = choose_device(options.device).type
    with closing(
        Runner(options.out / "runs.jsonl", options.data, device, options.jobs, options.seconds)
    ) as runner:
        if "search" in steps:
            winners = search(runner, cases, options.rounds)
            write_choices(winners, PRESETS_FILE if options.adopt else options.out / "choices.json")
            print(format_choices(winners, cases), end="\n\n", flush=True)
        if "table" in steps:
            run_tables(runner, cases, options.runs)
            print(format_tables(runner, cases, options.runs), end="\n\n", flush=True)
        if "depth" in steps:
            print(run_depth(runner, cases, options.runs, options.out / "depth.svg"), end="\n\n", flush=True)
        if "edges" in steps:
            picture = options.out / "coefficients.svg"
            print(run_edges(runner, cases, options.runs, picture), end="\n\n", flush=True)
        if "figure" in steps:
            print(run_two_class(runner, options.runs, options.out / "two-class.svg"))
    if runner.failures:
        raise SystemExit(f"{runner.failures} runs failed")


if __name__ == "__main__":
    main()
