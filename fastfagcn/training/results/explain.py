"""What a model has learned about each edge: the function under `fastfagcn explain`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastfagcn.checks import check_count
from fastfagcn.data import Split
from fastfagcn.data.options import TableOptions
from fastfagcn.progress import stage
from fastfagcn.training import ranks
from fastfagcn.training.engines import open_engine
from fastfagcn.training.engines.full_graph import FullGraphEngine
from fastfagcn.training.engines.module_copy import UserModel
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.memory import advising_on_memory
from fastfagcn.training.models import MODELS, EdgeValues
from fastfagcn.training.results.inference import Inference, classes_by_name, node_ids
from fastfagcn.training.results.report import Cell, count_cells
from fastfagcn.training.results.trained import load_run
from fastfagcn.training.runs.folder import RunFolder

# A gate beyond this, on either side, hardly responds to its edge any more.
SATURATED = 0.99
_MOST_CONFUSED_CLASSES = 1000


@dataclass(frozen=True)
class Explanation:
    """Tables with a row for each directed edge of the graph as the model reads it.

    Attributes:
        name, model, metric, best_epoch: Of the data, and of the run that is explained.
        edges: `source`, `target`, `source_class` and `target_class` (empty for a node with no label), then
            FAGCN's signed `coefficient` or GAT's `attention`, the mean of `layer_1`, `layer_2`, ..., or
            SATA's `kept_weight`, from 0 for a pruned edge to 1. None if the model learns no edge weights.
            A directed model has each edge once more, turned round, with True in a last column `against`.
        added: For SATA, the strongest edges that its last layer adds, with their `added_weight`.
        classes_are_predicted: Whether predictions stand in for labels, as no edge joins two labelled nodes.
        history: `epoch`, `train_loss`, `val_loss` and `val`.
        confusion: How many nodes of each class (rows) get each prediction (columns): the run's held-out
            nodes, and labelled nodes that it has never seen. None if there are none.
    """

    name: str
    model: str
    metric: str
    best_epoch: int
    edges: pd.DataFrame | None
    added: pd.DataFrame | None
    classes_are_predicted: bool
    history: pd.DataFrame
    confusion: pd.DataFrame | None = None

    @property
    def value_column(self) -> str:
        return self.learned().values.column

    def learned(self) -> "LearnedEdges":
        """The table of edges and what its values are, or an error if the model has none."""
        values = MODELS[self.model].edge_values
        if values is None or self.edges is None:
            raise SettingsError(nothing_learned(self.model))
        return LearnedEdges(self.edges, values)

    def class_map(self, classes: Sequence[str] | None = None) -> pd.DataFrame:
        """The mean value of the edges into each class (rows) from each class (columns), or NaN."""
        edges = self.learned().table
        names = list(edges["target_class"].cat.categories if classes is None else classes)
        edges = edges[edges["target_class"].isin(names) & edges["source_class"].isin(names)]
        means = edges.groupby(["target_class", "source_class"], observed=True)[self.value_column].mean()
        return means.unstack().reindex(index=names, columns=names)

    def summary(self) -> dict[str, float | None]:
        """Means over the edges between two nodes of known class; None where there are no such edges.

        Homophily is the share of the edges' weight that lies within classes. Without `edges` it is empty.
        `saturated` is the share of the signed gates, of all edges and layers, that are all but -1 or 1.
        """
        if self.edges is None:
            return {}
        same, different = split_by_class(self.edges, self.value_column)
        figures = {
            "same_class_mean": _share(same.sum(dtype=float), len(same)),
            "different_class_mean": _share(different.sum(dtype=float), len(different)),
            "homophily": _share(len(same), len(same) + len(different)),
        }
        if self.learned().values.lowest < 0:
            gates = self.edges.filter(like="layer_").to_numpy()
            figures["saturated"] = _share(int((abs(gates) > SATURATED).sum()), gates.size)
        if self.added is not None:
            kept = np.array([part.sum(dtype=float) for part in (same, different)])
            added = np.array([part.sum(dtype=float) for part in split_by_class(self.added, "added_weight")])
            for name, weights in (("kept", kept), ("added", added), ("after", kept + added)):
                figures[f"homophily_{name}"] = _share(weights[0], weights.sum())
        return figures


class LearnedEdges(NamedTuple):
    table: pd.DataFrame
    values: EdgeValues


def nothing_learned(model: str) -> str:
    return f"the {model} model has no learned edge weights to show, only its history and its errors"


def split_by_class(edges: pd.DataFrame, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The column's values on edges within a class, and on edges between classes."""
    sources, targets = (edges[f"{end}_class"].cat.codes.to_numpy() for end in ("source", "target"))
    values, known = edges[column].to_numpy(), (sources >= 0) & (targets >= 0)
    return values[known & (sources == targets)], values[known & (sources != targets)]


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _confusion_matrix(cells: Sequence[tuple[int, int, int]], class_names: list[str]) -> pd.DataFrame | None:
    """Of very many classes, only the largest are kept."""
    if not cells:
        return None
    table = pd.DataFrame(cells, columns=Cell._fields)
    sizes = table.groupby("actual")["nodes"].sum().reindex(range(len(class_names)), fill_value=0)
    kept = sorted(sizes.nlargest(_MOST_CONFUSED_CLASSES).index)
    table = table[table["actual"].isin(kept) & table["predicted"].isin(kept)]
    counts = table.set_index(["actual", "predicted"])["nodes"].unstack(fill_value=0)
    names = pd.Index(class_names)[kept]
    matrix = counts.reindex(index=kept, columns=kept, fill_value=0).to_numpy()
    return pd.DataFrame(matrix, index=names.rename("class"), columns=names)


@stage("explaining")
def explain(
    folder: str | Path,
    data: Any = None,
    *,
    run: int | None = None,
    known_labels: bool = False,
    same_graph: bool | None = None,
    added: int = 10_000,
    device: str | torch.device | None = None,
    model: UserModel | None = None,
    **tables: Any,
) -> Explanation:
    """Read the learned weight of every edge. `plot_explanation` draws the result.

    The arguments are those of `predict`, and `added`: how many of the edges that SATA adds to list. A model
    without learned edge weights, a module of your own included, gets only its history and its confusion
    matrix. Unless `data` is given, those are training's, and need neither the data nor the `model`.
    """
    check_count("added", added)
    options, device = TableOptions(**tables), ranks.choose_device(device)
    own_folder, manifest, run, saved = RunFolder(folder).best_model(run)
    own_folder.warn_if_unfinished()
    settings, class_names = manifest.settings, manifest.class_names
    confusion = _confusion_matrix(own_folder.read_confusion(run, len(class_names)), class_names)
    history, is_given = saved.history_table(), data is not None or bool(options.given())
    explanation = Explanation(
        manifest.name, settings.model, manifest.metric, saved.epoch, None, None, False, history, confusion
    )
    values = None if settings.kind.lacks_gates(settings) else settings.kind.edge_values
    if values is None and not is_given:
        return explanation
    trained = load_run(folder, run=run, device=device, model=model)
    inference = Inference.of(
        trained, data, options, known_labels=known_labels, same_graph=same_graph, skip=("split",)
    )
    dataset = inference.dataset
    advice = "explain holds the whole graph; try --device cpu, or give it a part of the graph"
    with ranks.working_on(device), advising_on_memory(device, advice), torch.no_grad():
        unlabelled = replace(dataset, y=None, class_names=class_names)
        arguments = unlabelled, settings, manifest.scaling, device
        engine: Any = FullGraphEngine(*arguments) if model is None else open_engine(*arguments, model)
        answers = inference.calibration.decide(inference.logits(engine))
        if is_given and (dataset.y is not None or inference.known is None):
            confusion = _confusion_matrix(_held_out_cells(inference, answers), class_names)
        explanation = replace(explanation, name=dataset.name, confusion=confusion)
        if values is None:
            return explanation
        predicted = dataset.y is None or not (dataset.y >= 0)[dataset.edge_index].all(axis=0).any()
        classes: Any = (answers, class_names) if predicted else (dataset.y, dataset.class_names)
        edges = _edge_tables(inference, engine, values, pd.Categorical.from_codes(*classes), added)
    return replace(explanation, **edges, classes_are_predicted=predicted)


def _held_out_cells(inference: Inference, answers: np.ndarray) -> list[Cell]:
    """Of the labelled nodes, only those that the run tested on or has never seen."""
    labels = classes_by_name(inference.dataset, inference.trained.manifest.class_names)
    is_counted = inference.is_unseen
    if inference.known is not None:
        parts = inference.known.parts
        # The last part is test, or val if the split has no test nodes.
        is_counted = is_counted | (parts == max(parts.max(), Split._fields.index("val")))
    is_counted = is_counted & (labels >= 0)
    return count_cells(labels[is_counted], answers[is_counted])


def _edge_tables(
    inference: Inference, engine: FullGraphEngine, values: EdgeValues, classes: pd.Categorical, added: int
) -> dict[str, Any]:
    """The `edges` and `added` of an `Explanation`."""
    model, ids = inference.trained.model, pd.Index(node_ids(inference.dataset))
    graph = engine.graph_for(model)

    def table(edge_index: Tensor, **figures: Tensor) -> pd.DataFrame:
        ends = dict(zip(("source", "target"), edge_index.cpu().numpy(), strict=True))
        columns = {end: ids[index] for end, index in ends.items()}
        columns |= {f"{end}_class": classes[index] for end, index in ends.items()}
        return pd.DataFrame(columns | {name: each.float().cpu().numpy() for name, each in figures.items()})

    if not values.by_layer:
        learned = model.learned_graph(engine.x, graph, num_added=added)
        return {
            "edges": table(learned.edge_index, **{values.column: learned.kept_weight}),
            "added": table(learned.added_edge_index, added_weight=learned.added_weight),
        }
    edge_index = graph.edge_index
    # A model's own loops are left out, since each would count as an edge within a class.
    is_link = edge_index[0] != edge_index[1]
    shown = [] if inference.shown is None else [inference.shown.to(engine.device)]
    gates = model.coefficients(engine.x, graph, *shown)[:, is_link]
    layers = {f"layer_{number}": gate for number, gate in enumerate(gates, start=1)}
    edges = table(edge_index[:, is_link], **{values.column: gates.mean(0)}, **layers)
    if model.directed:  # It lists each edge as given, and then turned round.
        edges["against"] = edges.index >= len(edges) // 2
    return {"edges": edges}
