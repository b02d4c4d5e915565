"""Results as text for people."""

import statistics
from operator import itemgetter
from typing import Any

import pandas as pd

from fastfagcn.host_memory import format_bytes
from fastfagcn.training.metrics import METRIC_NAMES
from fastfagcn.training.results import TrainResult

_LISTED_CLASSES = 10
_CLASS_ROWS = 20
_LONGEST_NAME = 60
_EXPLANATION_NAMES = {
    "same_class_mean": "mean within a class",
    "different_class_mean": "mean between classes",
    "homophily": "homophily as given",
    "saturated": "share of saturated gates",
    "homophily_kept": "homophily after pruning",
    "homophily_added": "homophily of added edges",
    "homophily_after": "homophily after both",
}


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot send commands to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.2%}"


def _decimal(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def _aligned(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:{width}}{printable(value)}" for name, value in rows.items())


def _table(rows: list[list[str]]) -> str:
    """The first column is aligned left, and the others right."""
    rows = [[printable(_short(cell)) for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows)


def describe_training(result: TrainResult) -> str:
    return "\n".join([_describe_score(result), _describe_comparisons(result), *_describe_classes(result)])


def _describe_score(result: TrainResult) -> str:
    metric = METRIC_NAMES[result.metric]
    if result.test_mean is None:
        score = statistics.fmean(run.report.score for run in result.runs)
        return f"validation {metric} {percent(score)} (the split has no test nodes)"
    spread = f" +/- {percent(result.test_std)} over {len(result.runs)} runs" if len(result.runs) > 1 else ""
    return f"test {metric} {percent(result.test_mean)}{spread}"


def _describe_comparisons(result: TrainResult) -> str:
    names = {
        "majority": "always the majority class",
        "without_graph": "a model without the graph" + " (run 0)" * (len(result.runs) > 1),
        "without_labels": "on this graph with its labels hidden",
        "average_precision": "average precision of the smaller class",
    }
    figures = result.comparisons()
    return _aligned(
        {f"  {name}": percent(figures[key]) for key, name in names.items() if figures[key] is not None}
    )


def _describe_classes(result: TrainResult) -> list[str]:
    scores = [each for each in result.class_scores() if each["nodes"]]
    listed = scores if len(scores) <= _CLASS_ROWS else sorted(scores, key=itemgetter("recall"))[:_CLASS_ROWS]
    rows = [
        [each["class"], f"{each['nodes']:,}", percent(each["precision"]), percent(each["recall"])]
        for each in listed
    ]
    lines = [_table([["class", "nodes", "precision", "recall"], *rows])]
    if len(listed) < len(scores):
        lines.append(f"these have the lowest recall of {len(scores):,} classes; --json has all")
    if missed := sum(each["recall"] == 0 for each in scores):
        lines.append(f"the model finds no held-out node of {missed:,} of the {len(scores):,} classes")
    if any(run.report.favours_rare for run in result.runs):
        lines.append(
            "the classes are imbalanced, so predictions favour the rare ones; --no-balance turns that off"
        )
    return lines


def describe_confusion(confusion: pd.DataFrame) -> list[str]:
    """No lines if the matrix is too large to read on a screen."""
    if len(confusion) > _LISTED_CLASSES:
        return []
    rows = [[str(name), *(f"{count:,}" for count in counts)] for name, counts in confusion.iterrows()]
    return [_table([["class \\ predicted", *confusion.columns], *rows])]


def describe_info(facts: dict[str, Any]) -> str:
    degrees, sizes = facts["degrees"], list(facts["class_sizes"].items())
    listed = [f"{_short(name)}: {size:,}" for name, size in sizes[:_LISTED_CLASSES]]
    listed += ["..."] * (len(sizes) > _LISTED_CLASSES)
    weighted = ", weighted" * facts["weighted"]
    rows = _aligned(
        {
            "name": facts["name"],
            "nodes": f"{facts['nodes']:,} ({facts['labelled']:,} labelled, {facts['isolated']:,} isolated)",
            "edges": f"{facts['edges']:,} ({'symmetric' if facts['symmetric'] else 'directed'}, "
            f"{facts['duplicates']:,} duplicates, {facts['loops']:,} loops{weighted})",
            "degree": f"mean {degrees['mean']:.1f}, median {degrees['median_in']:g}, "
            f"most in {degrees['max_in']:,}, most out {degrees['max_out']:,}",
            "features": f"{facts['features']:,}" + " (sparse)" * facts["sparse_features"],
            "classes": f"{facts['classes']:,}" + f" ({', '.join(listed)})" * bool(listed),
            "splits": str(facts["splits"] or "none"),
            "homophily": _decimal(facts["homophily"]),
            "backend": f"{facts['backend']} on {facts['device']} "
            f"(installed: {', '.join(facts['available_backends'])})",
            "training": f"about {format_bytes(facts['training_bytes'])} "
            f"of {format_bytes(facts['device_bytes'])}",
        }
    )
    return "\n".join([rows, *map(printable, facts["notes"])])


def describe_explanation(summary: dict[str, float | None]) -> str:
    return _aligned({_EXPLANATION_NAMES[key]: _decimal(value) for key, value in summary.items()})
