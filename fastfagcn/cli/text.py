"""Results as text for people."""

from typing import Any

from fastfagcn.host_memory import format_bytes
from fastfagcn.training.metrics import METRIC_NAMES
from fastfagcn.training.results import TrainResult

_LISTED_CLASSES = 10
_EXPLANATION_NAMES = {
    "same_class_mean": "mean within a class",
    "different_class_mean": "mean between classes",
    "homophily": "homophily as given",
    "homophily_kept": "homophily after pruning",
    "homophily_added": "homophily of added edges",
    "homophily_after": "homophily after both",
}


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot send commands to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.2%}"


def _decimal(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def _aligned(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:{width}}{printable(value)}" for name, value in rows.items())


def describe_training(result: TrainResult) -> str:
    metric = METRIC_NAMES[result.metric]
    if result.test_mean is None:
        return f"validation {metric} {percent(result.val_mean)} (the split has no test nodes)"
    spread = f" +/- {percent(result.test_std)} over {len(result.runs)} runs" if len(result.runs) > 1 else ""
    return f"test {metric} {percent(result.test_mean)}{spread}"


def describe_info(facts: dict[str, Any]) -> str:
    degrees, sizes = facts["degrees"], list(facts["class_sizes"].items())
    listed = [f"{name}: {size:,}" for name, size in sizes[:_LISTED_CLASSES]]
    listed += ["..."] * (len(sizes) > _LISTED_CLASSES)
    rows = _aligned(
        {
            "name": facts["name"],
            "nodes": f"{facts['nodes']:,} ({facts['labelled']:,} labelled, {facts['isolated']:,} isolated)",
            "edges": f"{facts['edges']:,} ({'symmetric' if facts['symmetric'] else 'directed'}, "
            f"{facts['duplicates']:,} duplicates, {facts['loops']:,} loops)",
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
