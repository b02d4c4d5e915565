"""Where the search for each graph's settings starts, and what it may try."""

from typing import Any, NamedTuple

from fastfagcn.training.settings import presets


class Space(NamedTuple):
    """`size` candidates: `start`, and points of `grid` laid over it. The `listed` ones follow."""

    start: dict[str, Any]
    grid: dict[str, tuple[Any, ...]]
    size: int
    listed: tuple[dict[str, Any], ...] = ()


def _citation(eps: float) -> Space:
    start = {"hidden": 16, "layers": 4, "dropout": 0.6, "weight_decay": 1e-3, "eps": eps}
    grid = {"eps": (0.2, 0.3, 0.4), "layers": (4, 6)}
    return Space({**start, "scaling": "rows", "select": "loss"}, grid, 6)


def _heterophilous(eps: float, grid: dict[str, tuple[Any, ...]], count: int) -> Space:
    start = {"hidden": 32, "layers": 2, "dropout": 0.5, "weight_decay": 5e-5, "eps": eps}
    return Space({**start, "lr": 0.01, "scaling": "none"}, grid, count)


# Thousands of word features on a few nodes overfit at once; ten dense features hardly can.
_WORDS = {
    "lr": (0.01, 0.03, 0.1),
    "weight_decay": (1e-4, 1e-3, 3e-3, 1e-2),
    "dropout": (0.3, 0.5, 0.7),
    "eps": (0.3, 0.6, 1.0),
}
_FEW_FEATURES = {
    "lr": (0.01, 0.03),
    "weight_decay": (0.0, 1e-5),
    "dropout": (0.0, 0.1),
    "eps": (0.1, 0.3),
    "scaling": ("none", "columns"),
}
_CHAMELEON = {"lr": (0.01, 0.03), "weight_decay": (0.0, 5e-5), "dropout": (0.3, 0.5), "eps": (0.1, 0.2, 0.4)}

_SATA_GRID = {"dropout": (0.3, 0.5, 0.7), "weight_decay": (5e-5, 5e-4, 5e-3), "output_scale": (1.0, 4.0)}


def _sata(**start: Any) -> Space:
    return Space({"split": "stratified", "scaling": "none", **start}, _SATA_GRID, 9)


_LINKED_PAGES = {
    "topology_start": "table",
    "direction": "target_to_source",
    "loop_weight": 0.0,
    "added_weight": 0.1,
    "output_scale": 1.0,
    "weight_decay": 5e-3,
}
_FILTERED = _sata(added_weight=0.1, step_size=3.0, output_scale=4.0, dropout=0.3, weight_decay=5e-4)


def _residual(**start: Any) -> Space:
    """No labels are input, as in the published work."""
    grid = {"hidden": (32, 64), "dropout": (0.3, 0.4, 0.5), "lr": (0.01, 0.03)}
    return Space({"label_input": False, "scaling": "columns", "hidden": 32, "patience": 0, **start}, grid, 9)


BASELINES = ("mlp", "gcn", "gat", "appnp")
BASELINE_GRAPHS = ("cora", "citeseer", "actor", "chameleon", "chameleon_filtered", "squirrel_filtered")
_CITATION_GRAPHS = ("cora", "citeseer", "pubmed")
_WIDE = 64


def _baseline(model: str, graph: str) -> Space:
    """The settings of the model's paper; FAGCN's preset; and that preset made wider."""
    preset = {"lr": 0.01, **presets()["fagcn"][graph]}
    papers: dict[str, Any] = {name: preset[name] for name in ("scaling", "select") if name in preset}
    papers |= {"hidden": 16} if model == "gcn" else {}  # The others are the defaults.
    fagcns = {name: value for name, value in preset.items() if name not in ("eps", "layers")}
    listed = [fagcns, {**fagcns, "hidden": _WIDE}]
    if model == "appnp":  # Its alpha plays the part of FAGCN's eps, which was searched.
        listed.append({**listed[-1], "alpha": 0.2 if graph in _CITATION_GRAPHS else 0.5})
    return Space(papers, {}, 1, tuple(listed))


SPACES = {
    "fagcn": {
        "cora": _citation(0.2),
        "citeseer": _citation(0.3),
        "pubmed": _citation(0.3),
        "actor": _heterophilous(0.5, _WORDS, 9),
        "chameleon": _heterophilous(0.4, _CHAMELEON, 9),
        "chameleon_filtered": _heterophilous(0.3, _WORDS, 27),
        "squirrel_filtered": _heterophilous(0.3, _WORDS, 27),
        "minesweeper": _heterophilous(0.3, _FEW_FEATURES, 9),
        "tolokers": _heterophilous(0.3, _FEW_FEATURES, 9),
    },
    "residual": {
        "minesweeper": _residual(layers=16, dropout=0.4, lr=0.03, epochs=700),
        "tolokers": _residual(layers=8, dropout=0.3, lr=0.02, epochs=300),
    },
    "sata": {
        "cora": _sata(output_scale=4.0, dropout=0.7, weight_decay=5e-4),
        "citeseer": _sata(output_scale=1.0, dropout=0.5, weight_decay=5e-4),
        "photo": _sata(topology_weight=0.0, threshold=0.8, output_scale=4.0, dropout=0.5, weight_decay=5e-5),
        "chameleon": _sata(**_LINKED_PAGES, step_size=3.0, dropout=0.5),
        "squirrel": _sata(**_LINKED_PAGES, topology_weight=0.1, dropout=0.7),
        "chameleon_filtered": _FILTERED,
        "squirrel_filtered": _FILTERED,
    },
    **{model: {graph: _baseline(model, graph) for graph in BASELINE_GRAPHS} for model in BASELINES},
}
