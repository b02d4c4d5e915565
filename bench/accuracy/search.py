"""Chooses settings by successive halving, on validation scores alone."""

import itertools
import json
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastfagcn.data.atomic import replacing
from fastfagcn.training.settings import make_settings

from .jobs import Job, Runner
from .spaces import SPACES, Space
from .tables import Case, markdown_table

# The tables' runs have other seeds, and so other weights and other 60/20/20 splits.
FIRST_SEED = 1000
# Each round keeps the best third of the candidates, until one is left, and has this many runs.
ROUNDS = (1, 3, 10)
SHRINK = 3

Options = dict[str, Any]


def candidates(space: Space) -> list[Options]:
    """The starting point, a fixed random sample of the grid, and the listed candidates."""
    grid = [
        {**space.start, **dict(zip(space.grid, values, strict=True))}
        for values in itertools.product(*space.grid.values())
    ]
    random.Random(0).shuffle(grid)
    sampled = [space.start, *(options for options in grid if options != space.start)][: space.size]
    return [*sampled, *space.listed]


def _jobs(case: Case, options: Options, runs: int) -> list[Job]:
    model, graph = case
    settings = (make_settings({**options, "model": model, "seed": FIRST_SEED + k}) for k in range(runs))
    return [Job(graph, each, k, tested=False) for k, each in enumerate(settings)]


def search(
    runner: Runner, cases: Sequence[Case], rounds: Sequence[int] = ROUNDS
) -> dict[Case, tuple[Options, float]]:
    """The winner and its mean validation score, for each case whose last round ended in time."""
    alive = {(model, graph): candidates(SPACES[model][graph]) for model, graph in cases}
    winners: dict[Case, tuple[Options, float]] = {}
    for runs in rounds:
        runner.run(
            job for case, field in alive.items() for options in field for job in _jobs(case, options, runs)
        )
        for case, field in list(alive.items()):
            records = [runner.records(_jobs(case, options, runs)) for options in field]
            if any(len(found) < runs for found in records):
                del alive[case]
                winners.pop(case, None)
                continue
            means = [statistics.fmean(record["val"] for record in found) for found in records]
            ranked = sorted(zip(field, means, strict=True), key=lambda pair: -pair[1])
            winners[case] = ranked[0]
            alive[case] = [options for options, _ in ranked[: -(-len(ranked) // SHRINK)]]
            if len(alive[case]) == 1:
                del alive[case]
    return winners


def format_choices(winners: dict[Case, tuple[Options, float]], cases: Sequence[Case]) -> str:
    rows = [
        [" ".join(case), f"{100 * winners[case][1]:.1f}", json.dumps(winners[case][0])]
        if case in winners
        else [" ".join(case), "not finished", ""]
        for case in cases
    ]
    return markdown_table(["", "validation", "settings"], rows)


def write_choices(winners: dict[Case, tuple[Options, float]], path: Path) -> None:
    """Merge the winners into a file in the presets' format, one line to a preset."""
    presets = json.loads(path.read_text()) if path.exists() else {}
    for (model, graph), (options, _) in winners.items():
        presets.setdefault(model, {})[graph] = options
    blocks = []
    for model, graphs in presets.items():
        lines = ",\n".join(f'    "{graph}": {json.dumps(options)}' for graph, options in graphs.items())
        blocks.append(f'  "{model}": {{\n{lines}\n  }}')
    with replacing(path) as draft:
        draft.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
