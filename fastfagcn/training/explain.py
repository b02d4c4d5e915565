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
from fastfagcn.data.options import TableOptions
from fastfagcn.progress import stage
from fastfagcn.training import ranks
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.full_graph import FullGraphEngine
from fastfagcn.training.inference import Inference, classes_by_name
from fastfagcn.training.memory import advising_on_memory
from fastfagcn.training.models import MODELS, EdgeValues
from fastfagcn.training.predict import node_ids
from fastfagcn.training.rare_classes import predicted_classes
from fastfagcn.training.report import Cell, count_cells
from fastfagcn.training.run_folder import RunFolder
from fastfagcn.training.trained import load_run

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
        added: For SATA, the strongest edges that its last layer adds, with their `added_weight`.
        classes_are_predicted: Whether predictions stand in for labels, as no edge joins two labelled nodes.
        history: `epoch`, `train_loss`, `val_loss` and `val`.
        confusion: How many nodes of each class (rows) get each prediction (columns): the run's held-out
            nodes, or the labelled ones of a new graph. None if there are none, or the run has not ended.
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


def _confusion_matrix(cells: list[Cell], class_names: list[str]) -> pd.DataFrame | None:
    """Of very many classes, only the largest are kept."""
    if not cells:
        return None
    table = pd.DataFrame(cells)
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
    added: int = 10_000,
    device: str | torch.device | None = None,
    **tables: Any,
) -> Explanation:
    """Read the learned weight of every edge. `plot_explanation` draws the result.

    The arguments are those of `predict`, and `added`: how many of the edges that SATA adds to list. A model
    without learned edge weights, a module of your own included, gets only its history and the
    confusion matrix of training, and no data is read.
    """
    check_count("added", added)
    table_options = TableOptions(**tables)
    device = ranks.choose_device(device)
    run_folder = RunFolder(folder)
    manifest = run_folder.read_manifest()
    settings, saved = manifest.settings, run_folder.load_model(manifest.settings.runs, run)
    history, learned_values = run_folder.read_history(saved.run), settings.kind.edge_values
    report = run_folder.read_report(saved.run, len(manifest.class_names))
    confusion = _confusion_matrix([] if report is None else report.confusion, manifest.class_names)
    bare = Explanation(
        manifest.name, settings.model, manifest.metric, saved.epoch, None, None, False, history, confusion
    )
    if learned_values is None or settings.kind.lacks_gates(settings):
        return bare
    trained = load_run(folder, run=saved.run, device=device)
    model = trained.model
    dataset = trained.open_data(data, table_options, skip=("split",))
    inference = Inference.of(trained, dataset, data is None and not table_options.given(), known_labels)
    advice = "explain holds the whole graph; try --device cpu, or give it a part of the graph"
    with ranks.working_on(device), advising_on_memory(device, advice), torch.no_grad():
        engine = FullGraphEngine(dataset, settings, manifest.scaling, device)
        graph = engine.graph_for(model)
        classes, class_names = dataset.y, dataset.class_names
        predicted = classes is None or not (classes >= 0)[dataset.edge_index].all(axis=0).any()
        is_new = manifest.fingerprint is not None and inference.seen is None
        if predicted or is_new:
            answers = predicted_classes(inference.logits(engine), inference.offsets)
        if is_new:
            labels = classes_by_name(dataset, manifest.class_names)
            cells = count_cells(labels[labels >= 0], answers[labels >= 0])
            bare = replace(bare, confusion=_confusion_matrix(cells, manifest.class_names))
        if classes is None or predicted:
            classes, class_names = answers, manifest.class_names
        ids, named_classes = pd.Index(node_ids(dataset)), pd.Categorical.from_codes(classes, class_names)

        def table(edge_index: Tensor, **values: Tensor) -> pd.DataFrame:
            ends = dict(zip(("source", "target"), edge_index.cpu().numpy(), strict=True))
            columns = {end: ids[index] for end, index in ends.items()}
            columns |= {f"{end}_class": named_classes[index] for end, index in ends.items()}
            return pd.DataFrame(
                columns | {name: value.float().cpu().numpy() for name, value in values.items()}
            )

        if learned_values.by_layer:
            edge_index = graph.edge_index
            # A model's own loops are left out, since each would count as an edge within a class.
            is_link = edge_index[0] != edge_index[1]
            shown = [] if inference.shown is None else [inference.shown.to(device)]
            gates = model.coefficients(engine.x, graph, *shown)[:, is_link]
            layers = {f"layer_{number}": gate for number, gate in enumerate(gates, start=1)}
            edges = table(edge_index[:, is_link], **{learned_values.column: gates.mean(0)}, **layers)
            added_edges = None
        else:
            learned = model.learned_graph(engine.x, graph, num_added=added)
            edges = table(learned.edge_index, **{learned_values.column: learned.kept_weight})
            added_edges = table(learned.added_edge_index, added_weight=learned.added_weight)
    return replace(bare, name=dataset.name, edges=edges, added=added_edges, classes_are_predicted=predicted)
