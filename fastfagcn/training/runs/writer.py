"""The run folder as a training uses it.

Each file is replaced in one step, and no model is removed before its successor is on disk. A kill at any
moment therefore leaves a folder that predicts and resumes.
"""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from torch import Tensor

from fastfagcn import __version__
from fastfagcn.data import Dataset
from fastfagcn.data.atomic import remove_drafts, replacing
from fastfagcn.data.writing import write_table
from fastfagcn.training import ranks
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.runs import migration
from fastfagcn.training.runs.folder import FORMAT_VERSION, RunFolder
from fastfagcn.training.runs.known_graph import KnownNodes, Sketch
from fastfagcn.training.runs.manifest import Manifest, checksum_of
from fastfagcn.training.runs.saved_model import SavedModel
from fastfagcn.training.runs.tensor_files import load_tensors, save_arrays, save_tensors

T = TypeVar("T")

# A training writes these before it has trained anything.
_DESCRIPTIONS = {"run.json", "ids.json", "graph.safetensors", "initial.safetensors", "nodes.safetensors"}
_OUTCOMES = {"checkpoint.safetensors", "model.safetensors", "history.csv", "report.json", "results.json"}


def _on_rank_0(method: Callable[..., T]) -> Callable[..., T | None]:
    """All ranks call the method and get its result, but only rank 0 touches the folder, if there is one."""

    @wraps(method)
    def call(self: "FolderWriter", *arguments: Any) -> T | None:
        return ranks.from_main(method, self, *arguments) if self.is_kept else None

    return call


class FolderWriter(RunFolder):
    """Without a path it keeps nothing and finds nothing, so that training need not ask if it has a folder."""

    def __init__(self, path: str | Path | None, trial: str | None = None) -> None:
        super().__init__(path or "", trial)
        self.is_kept, self._has_started = path is not None, False

    def trial(self, name: str) -> "FolderWriter":
        return FolderWriter(self.path if self.is_kept else None, name)

    @_on_rank_0
    def find_run(self, resume: bool) -> Manifest | None:
        """The manifest of the run to resume, or None if a new run may begin. Any other folder is refused."""
        if self.path.is_file():
            raise RunFolderError(f"{self.path} is a file: choose another --out")
        if not self.manifest_path.exists():
            if any(self.path.glob("[!.]*")):  # Hidden files are the lock, and drafts that a kill left.
                raise RunFolderError(f"{self.path} is not empty and holds no run.json: choose another --out")
            return None
        files = (path for path in self.path.rglob("*.*") if not path.name.startswith("."))
        if not resume and any(path.name not in _DESCRIPTIONS for path in files):
            raise RunFolderError(
                f"{self.path} already holds a run: continue it with --resume, or choose another --out"
            )
        manifest = self.read_manifest()  # This also refuses another program's run.json.
        return manifest if resume else None

    @_on_rank_0
    def lock(self, stack: ExitStack) -> None:
        """Create the folder, and keep other trainings out until the stack closes or the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.path / ".lock").acquire(blocking=False))
        except Timeout:
            raise RunFolderError(f"{self.path} is in use by another training") from None

    @_on_rank_0
    def start(
        self, manifest: Manifest, dataset: Dataset, first_weights: dict[str, Tensor] | None = None
    ) -> None:
        """Describe the training and its data, once no checkpoint or model has proved to be damaged."""
        if self._has_started:
            return
        self._has_started, runs = True, range(manifest.settings.runs)
        for run in runs:
            self._read_progress(run)
        # The caller holds the lock, so any draft of the folder's own files was left by a kill.
        for folder in (self.path, *self.path.glob("run-*")):
            remove_drafts(folder, _DESCRIPTIONS | _OUTCOMES)
        migration.rewrite_models(map(self.model_path, runs))
        # In a new folder the manifest comes first, as it marks the folder as ours. In one of an older format
        # it comes last, so that a kill leaves the old manifest with all the files that it needs.
        if not self.manifest_path.exists():
            self._write_manifest(manifest)
        save_arrays(self.sketch_path, Sketch.of(dataset)._asdict())
        if dataset.ids is None:
            self.ids_path.unlink(missing_ok=True)
        else:
            _write_json(self.ids_path, list(dataset.ids), indent=None)
        if first_weights is None:
            self.first_weights_path.unlink(missing_ok=True)
        else:
            save_tensors(self.first_weights_path, first_weights, {})
        self._write_manifest(manifest)

    @_on_rank_0
    def adopt(self, manifest: Manifest, state: dict[str, Tensor] | None, model: SavedModel) -> None:
        """Make the winner's trial the first run. Writing the manifest then makes the choice stand."""
        if state is not None:
            save_tensors(self.checkpoint_path(0), state, {})
        self._write_model(0, model)
        self._write_manifest(manifest)

    def _write_manifest(self, manifest: Manifest) -> None:
        values = {"format_version": FORMAT_VERSION, "fastfagcn_version": __version__, **manifest.to_json()}
        _write_json(self.manifest_path, {**values, "crc32": checksum_of(json.loads(json.dumps(values)))})
        if manifest.choice is not None and manifest.choice.is_made and self.trials_path.exists():
            shutil.rmtree(self.trials_path)

    @_on_rank_0
    def load_first_weights(self) -> dict[str, Tensor] | None:
        return load_tensors(self.first_weights_path)[0] if self.first_weights_path.exists() else None

    def _read_progress(self, run: int) -> tuple[dict[str, Tensor] | None, SavedModel | None]:
        """The run's checkpoint and its model. Either may be missing, or older than the other."""
        path = self.checkpoint_path(run)
        try:
            state = load_tensors(path)[0] if path.exists() else None
        except RunFolderError as error:
            raise RunFolderError(f"{error}; delete it to resume without it") from error
        return state, self.read_model(run)

    load_progress = _on_rank_0(_read_progress)

    @_on_rank_0
    def save_nodes(self, run: int, nodes: KnownNodes) -> None:
        save_arrays(self.nodes_path(run), nodes._asdict())

    @_on_rank_0
    def save_checkpoint(self, run: int, state: dict[str, Tensor]) -> None:
        save_tensors(self.checkpoint_path(run), state, {})

    def _write_model(self, run: int, model: SavedModel) -> None:
        for summary in (self.results_path, self.run_file(run, "report.json")):
            summary.unlink(missing_ok=True)  # It describes the model as it was.
        save_tensors(self.model_path(run), model.weights, model.notes())
        self._write_history(run, model)

    save_model = _on_rank_0(_write_model)

    def _write_history(self, run: int, model: SavedModel) -> None:
        write_table(model.history_table(), self.run_file(run, "history.csv"))

    @_on_rank_0
    def save_report(self, run: int, model: SavedModel, report: dict[str, Any]) -> None:
        self._write_history(run, model)  # A kill may have come between the model and its history.
        _write_json(self.run_file(run, "report.json"), report, indent=None)

    @_on_rank_0
    def save_results(self, results: dict[str, Any]) -> None:
        _write_json(self.results_path, results)


def latest_folder(parent: Path, name: str) -> Path | None:
    """The last of the folders parent/name-K, if there is one."""
    stem, number = _last_number(parent, name)
    return parent / f"{stem}-{number}" if number else None


def new_folder(parent: Path, name: str) -> Path:
    """A new folder parent/name-K."""
    stem, number = _last_number(parent, name)
    while True:
        number += 1
        try:
            (parent / f"{stem}-{number}").mkdir(parents=True)
        except FileExistsError:
            continue  # Another process has just taken it.
        return parent / f"{stem}-{number}"


def _last_number(parent: Path, name: str) -> tuple[str, int]:
    """The name as folders spell it, and the highest number after it in `parent`, or 0."""
    stem = re.sub(r"[^\w.-]+", "_", name)[:100]
    found = (re.fullmatch(rf"{re.escape(stem)}-(\d+)", path.name) for path in parent.glob(f"{stem}-*"))
    return stem, max((int(match[1]) for match in found if match), default=0)


def _write_json(path: Path, values: Any, indent: int | None = 2) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(values, indent=indent) + "\n", encoding="utf-8")
