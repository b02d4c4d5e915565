"""Reads the folder that a training writes. docs/training.md describes its files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastfagcn import __version__
from fastfagcn.data import Dataset
from fastfagcn.data.errors import warn
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.runs import migration
from fastfagcn.training.runs.known_graph import KnownNodes, Sketch, places_in_training
from fastfagcn.training.runs.manifest import Manifest, checksum_of
from fastfagcn.training.runs.saved_model import SavedModel
from fastfagcn.training.runs.source import ids_checksum
from fastfagcn.training.runs.tensor_files import load_arrays, load_tensors

FORMAT_VERSION = 3


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    """Turn whatever reading a file of the wrong form can raise into an error that names it."""
    try:
        yield
    except RunFolderError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise RunFolderError(f"{path}: damaged ({type(error).__name__}: {error})") from error


class RunFolder:
    """With a `trial`, a run's checkpoint and model are those of that candidate of the choice."""

    def __init__(self, path: str | Path, trial: str | None = None) -> None:
        self.path = Path(path)
        self.manifest_path, self.results_path = self.path / "run.json", self.path / "results.json"
        self.ids_path, self.sketch_path = self.path / "ids.json", self.path / "graph.safetensors"
        self.first_weights_path, self.trials_path = self.path / "initial.safetensors", self.path / "trials"
        self._runs = self.path if trial is None else self.trials_path / trial

    def run_file(self, run: int, name: str) -> Path:
        return self._runs / f"run-{run}" / name

    def checkpoint_path(self, run: int) -> Path:
        return self.run_file(run, "checkpoint.safetensors")

    def model_path(self, run: int) -> Path:
        return self.run_file(run, "model.safetensors")

    def nodes_path(self, run: int) -> Path:
        """The file of a run's split, which the trials of all candidates share."""
        return self.path / f"run-{run}" / "nodes.safetensors"

    def warn_if_unfinished(self) -> None:
        if not self.results_path.exists():
            warn(f"{self.path} has not finished training: these are its best weights so far")

    def read_manifest(self) -> Manifest:
        if not self.manifest_path.exists():
            raise RunFolderError(f"{self.path} is not a run folder: it has no run.json")
        with _naming_damage(self.manifest_path):
            values = json.loads(self.manifest_path.read_bytes())
            if (version := values["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise RunFolderError(
                    f"{self.manifest_path}: has format version {version}, and fastfagcn {__version__} reads "
                    f"versions 1 to {FORMAT_VERSION}"
                )
            if version < FORMAT_VERSION:
                values = migration.manifest_values(values, has_model=self.model_path(0).exists())
            elif values["crc32"] != checksum_of(values):
                raise RunFolderError(
                    f"{self.manifest_path}: damaged (its contents do not match its checksum)"
                )
            return Manifest.from_json(values)

    def read_model(self, run: int) -> SavedModel | None:
        if not (path := self.model_path(run)).exists():
            return None
        weights, notes = load_tensors(path)
        with _naming_damage(path.parent):
            return migration.saved_model(weights, notes, path) or SavedModel.from_notes(weights, notes)

    def best_model(self, run: int | None) -> tuple["RunFolder", Manifest, int, SavedModel]:
        """The given run's model, or that of the best run on validation, with its folder and its settings.

        Until the choice of a model is made, it is that of the leading candidate.
        """
        folder, manifest = self, self.read_manifest()
        if (choice := manifest.choice) is not None and not choice.is_made:
            models = {each: RunFolder(self.path, each.name).read_model(0) for each in choice.candidates}
            tried = [replace(each, val=model.val) for each, model in models.items() if model]
            if leader := replace(choice, candidates=tried).leader():
                folder, manifest = RunFolder(self.path, leader.name), manifest.with_settings(leader.settings)
        runs = range(manifest.settings.runs)
        if run is not None and run not in runs:
            raise RunFolderError(f"{self.path} has runs 0 to {runs[-1]}, and no run {run}")
        found = ((k, model) for k in runs if run in (None, k) and (model := folder.read_model(k)))
        if (best := max(found, key=lambda each: each[1].val, default=None)) is None:
            raise RunFolderError(f"{self.model_path(run or 0)} is missing: finish training with --resume")
        return folder, manifest, *best

    def read_confusion(self, run: int, num_classes: int) -> list[tuple[int, int, int]]:
        """The cells of the run's report. There are none until it has ended."""
        if not (path := self.run_file(run, "report.json")).exists():
            return []
        with _naming_damage(path):
            classes: Any = range(num_classes)
            cells = json.loads(path.read_bytes())["confusion"]
            return [(classes[actual], classes[predicted], int(nodes)) for actual, predicted, nodes in cells]

    def read_known_nodes(self, run: int, manifest: Manifest) -> KnownNodes | None:
        """None if the folder has no record of the run's split."""
        if not (path := self.nodes_path(run)).exists():
            return None
        with _naming_damage(path):
            nodes = KnownNodes(**load_arrays(path))
        if any(values.shape != (manifest.num_nodes,) for values in nodes):
            raise RunFolderError(f"{path}: does not describe the nodes of this run")
        return nodes

    def places_of(self, dataset: Dataset, manifest: Manifest) -> Any:
        """For each node of `dataset`, the place of its id in the training graph, or -1."""
        with _naming_damage(self.ids_path):
            ids = json.loads(self.ids_path.read_bytes()) if self.ids_path.exists() else None
            if ids_checksum(ids, manifest.num_nodes) != manifest.ids_checksum:
                raise ValueError("it does not list the nodes of this run; train --resume writes it again")
        return places_in_training(dataset, ids, manifest.num_nodes)

    def recognises(self, dataset: Dataset, places: Any) -> bool | None:
        """Whether `dataset` is the training graph or an update of it, or None in doubt."""
        if not self.sketch_path.exists():
            return migration.recognises(dataset, json.loads(self.manifest_path.read_bytes()))
        with _naming_damage(self.sketch_path):
            sketch = Sketch(**load_arrays(self.sketch_path))
        return sketch.recognises(dataset, places)
