"""The folder that a training writes, and that resuming, predicting and explaining read.

docs/training.md describes the files. Each is replaced in one step, so a kill never leaves half of one.
"""

import json
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fastfagcn import __version__
from fastfagcn.data import Dataset
from fastfagcn.data.atomic import remove_drafts, replacing
from fastfagcn.data.errors import reading
from fastfagcn.data.writing import write_table
from fastfagcn.training.errors import RunFolderError
from fastfagcn.training.known_nodes import KnownNodes
from fastfagcn.training.loop import Epoch, Run
from fastfagcn.training.manifest import Manifest
from fastfagcn.training.report import Report
from fastfagcn.training.tensor_files import load_tensors, save_tensors

FORMAT_VERSION = 2
_TOP_FILES = ("run.json", "ids.json", "initial.safetensors", "results.json")
_RUN_FILES = (
    "checkpoint.safetensors",
    "model.safetensors",
    "history.csv",
    "nodes.safetensors",
    "report.json",
)

# What reading a JSON file of the wrong form can raise.
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)


class SavedModel(NamedTuple):
    run: int
    epoch: int
    val: float
    weights: dict[str, Tensor]
    path: Path


class SavedRun(NamedTuple):
    """What `save_best` wrote. It can be ahead of the checkpoint, which a user may also have deleted."""

    best_weights: dict[str, Tensor]
    best_epoch: int
    history: list[Epoch]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._manifest, self._results = self.path / "run.json", self.path / "results.json"
        self.initial_path = self.path / "initial.safetensors"
        self._trials = self.path / "trials"

    @classmethod
    def latest(cls, parent: Path, name: str) -> "RunFolder | None":
        """The last of the folders parent/name-K, if there is one."""
        stem, number = _last_number(parent, name)
        return cls(parent / f"{stem}-{number}") if number else None

    @classmethod
    def numbered(cls, parent: Path, name: str) -> "RunFolder":
        """A new folder parent/name-K."""
        stem, number = _last_number(parent, name)
        while True:
            number += 1
            try:
                (parent / f"{stem}-{number}").mkdir(parents=True)
            except FileExistsError:
                continue  # Another process has just taken it.
            return cls(parent / f"{stem}-{number}")

    def has_run(self) -> bool:
        return self._manifest.exists()

    def is_finished(self) -> bool:
        return self._results.exists()

    def find_run(self, resume: bool) -> Manifest | None:
        """The manifest of the run to resume, or None if a new run may begin. Any other folder is refused."""
        if resume and self.has_run():
            return self.read_manifest()
        self._check_vacant()
        return None

    def _check_vacant(self) -> None:
        """Refuse a folder with any files, except those of a training that failed before it saved an epoch."""
        # Hidden files are the lock, and the drafts that a killed training left.
        names = {path.name for path in self.path.glob("[!.]*")}
        if self.path.is_file():
            raise RunFolderError(f"{self.path} is a file: choose another --out")
        if not names:
            return
        if not self.has_run():
            raise RunFolderError(f"{self.path} is not empty and holds no run.json: choose another --out")
        if names - {"run.json", "ids.json", self.initial_path.name}:
            raise RunFolderError(
                f"{self.path} already holds a run: continue it with --resume, or choose another --out"
            )
        self.read_manifest()  # This refuses another program's run.json.

    def lock(self, stack: ExitStack) -> None:
        """Create the folder, and keep other trainings out until the stack closes or the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.path / ".lock").acquire(blocking=False))
        except Timeout:
            raise RunFolderError(f"{self.path} is in use by another training") from None

    def start(self, manifest: Manifest, dataset: Dataset, initial: dict[str, Tensor] | None = None) -> None:
        """Write the manifest and the ids, once no file of an earlier training has proved to be damaged.

        `initial` holds the weights that every run starts from, if the seeds do not decide them. The caller
        holds the lock, so any draft of the folder's own files was left by a kill, and is removed.
        """
        for index in range(manifest.settings.runs):
            self.load_checkpoint(index)
            self.load_best(index)
            remove_drafts(self.model_path(index).parent, _RUN_FILES)
        remove_drafts(self.path, _TOP_FILES)
        header = {"format_version": FORMAT_VERSION, "fastfagcn_version": __version__}
        _write_json(self._manifest, {**header, **manifest.to_json()})
        if dataset.ids is not None:
            _write_json(self.path / "ids.json", list(dataset.ids), indent=None)
        else:
            (self.path / "ids.json").unlink(missing_ok=True)
        if initial is not None:
            save_tensors(self.initial_path, initial, {})
        else:
            self.initial_path.unlink(missing_ok=True)
        if manifest.choice is not None and manifest.choice.is_made and self._trials.exists():
            shutil.rmtree(self._trials)

    def trial(self, name: str) -> "RunFolder":
        """Where a candidate keeps its checkpoint until the choice is made."""
        return RunFolder(self._trials / name)

    def remove_runs(self, count: int) -> None:
        """Forget what was trained, since more epochs have changed the choice of model."""
        self._results.unlink(missing_ok=True)
        for index in range(count):
            for name in _RUN_FILES:
                self._file(index, name).unlink(missing_ok=True)

    def load_initial(self) -> dict[str, Tensor] | None:
        """The weights that the runs start from, if they were saved and a run has got anywhere with them."""
        has_begun = self.checkpoint_path(0).parent.exists()
        return load_tensors(self.initial_path)[0] if has_begun and self.initial_path.exists() else None

    def read_manifest(self) -> Manifest:
        if not self.has_run():
            raise RunFolderError(f"{self.path} is not a run folder: it has no run.json")
        try:
            values = json.loads(self._manifest.read_bytes())
            version = values.pop("format_version")
            if version in range(1, FORMAT_VERSION + 1):
                del values["fastfagcn_version"]
                return Manifest.from_json(values, version)
        except _DAMAGE as error:
            raise RunFolderError(f"{self._manifest}: damaged ({type(error).__name__}: {error})") from error
        raise RunFolderError(
            f"{self._manifest}: has format version {version}, and fastfagcn {__version__} reads "
            f"versions 1 to {FORMAT_VERSION}"
        )

    def write_results(self, results: dict[str, Any]) -> None:
        _write_json(self._results, results)

    def write_report(self, run: int, report: Report) -> None:
        _write_json(self._file(run, "report.json"), vars(report), indent=None)

    def read_report(self, run: int, num_classes: int) -> Report | None:
        """None until the run has ended."""
        path = self._file(run, "report.json")
        try:
            return Report.from_json(json.loads(path.read_bytes()), num_classes) if path.exists() else None
        except _DAMAGE as error:
            raise RunFolderError(f"{path}: damaged ({type(error).__name__}: {error})") from error

    def save_nodes(self, run: int, nodes: KnownNodes) -> None:
        tensors = {name: torch.from_numpy(values) for name, values in nodes._asdict().items()}
        save_tensors(self.nodes_path(run), tensors, {})

    def read_ids(self, num_nodes: int) -> list[str] | None:
        """Those of the training data, or None if they are 0 to n - 1."""
        path = self.path / "ids.json"
        if not path.exists():
            return None
        with reading(path):
            ids = json.loads(path.read_bytes())
        if not isinstance(ids, list) or len(ids) != num_nodes:
            raise RunFolderError(f"{path}: does not list the {num_nodes} nodes of this run")
        return ids

    def load_nodes(self, run: int, num_nodes: int) -> KnownNodes | None:
        """None for a run of format 1."""
        path = self.nodes_path(run)
        if not path.exists():
            return None
        tensors, _ = load_tensors(path)
        if {name: values.shape for name, values in tensors.items()} != dict.fromkeys(
            KnownNodes._fields, (num_nodes,)
        ):
            raise RunFolderError(f"{path}: does not describe the nodes of this run")
        return KnownNodes(**{name: values.numpy() for name, values in tensors.items()})

    def checkpoint_path(self, run: int) -> Path:
        return self._file(run, "checkpoint.safetensors")

    def nodes_path(self, run: int) -> Path:
        return self._file(run, "nodes.safetensors")

    def model_path(self, run: int) -> Path:
        return self._file(run, "model.safetensors")

    def save_checkpoint(self, index: int, run: Run) -> None:
        """The checkpoint goes first, so that after a kill it can make the other files again."""
        save_tensors(self.checkpoint_path(index), run.state(), {})
        self.save_best(index, run)

    def save_best(self, index: int, run: Run) -> None:
        """The weights of the best epoch so far and the history, unless those on disk were trained longer."""
        if len(run.history) < run.saved_epochs:
            return
        for summary in (self._results, self._file(index, "report.json")):
            summary.unlink(missing_ok=True)  # It describes the model as it was.
        self.save_model(index, run.best_weights, run.best_epoch, run.history[run.best_epoch - 1].val)
        history = pd.DataFrame(run.history)
        history.insert(0, "epoch", history.index + 1)
        write_table(history, self._file(index, "history.csv"))

    def save_model(self, run: int, weights: dict[str, Tensor], epoch: int, val: float) -> None:
        save_tensors(self.model_path(run), weights, {"epoch": str(epoch), "val": repr(val)})

    def load_best(self, run: int) -> SavedRun | None:
        if not self.model_path(run).exists():
            return None
        model, history = _read_model(run, self.model_path(run)), []
        if self._file(run, "history.csv").exists():
            table = self.read_history(run)[list(Epoch._fields)]
            history = [Epoch(*figures) for figures in table.to_numpy(float).tolist()]
        return SavedRun(model.weights, model.epoch, history)

    def load_checkpoint(self, run: int) -> dict[str, Tensor] | None:
        path = self.checkpoint_path(run)
        return load_tensors(path)[0] if path.exists() else None

    def load_model(self, runs: int, run: int | None) -> SavedModel:
        """The given run's best weights; by default, those of the run with the best validation score."""
        paths = {index: self.model_path(index) for index in range(runs)}
        if run is not None and run not in paths:
            raise RunFolderError(f"{self.path} has runs 0 to {runs - 1}, and no run {run}")
        found = [index for index, path in paths.items() if run in (None, index) and path.exists()]
        if not found:
            raise RunFolderError(f"{paths[run or 0]} is missing: finish training with --resume")
        return max((_read_model(index, paths[index]) for index in found), key=lambda model: model.val)

    def read_history(self, run: int) -> pd.DataFrame:
        path = self._file(run, "history.csv")
        with reading(path):
            # pandas' own parser may round the last digit, and a run's results are read from here.
            exact = {"epoch": int, **dict.fromkeys(Epoch._fields, float)}
            return pd.read_csv(path, usecols=list(exact), converters=exact)

    def _file(self, run: int, name: str) -> Path:
        return self.path / f"run-{run}" / name


def _last_number(parent: Path, name: str) -> tuple[str, int]:
    """The name as folders spell it, and the highest number after it in `parent`, or 0."""
    stem = re.sub(r"[^\w.-]+", "_", name)[:100]
    found = (re.fullmatch(rf"{re.escape(stem)}-(\d+)", path.name) for path in parent.glob(f"{stem}-*"))
    return stem, max((int(match[1]) for match in found if match), default=0)


def _read_model(run: int, path: Path) -> SavedModel:
    weights, notes = load_tensors(path)
    if "val" not in notes:
        raise RunFolderError(f"{path}: is not a saved model")
    return SavedModel(run, int(notes["epoch"]), float(notes["val"]), weights, path)


def _write_json(path: Path, values: Any, indent: int | None = 2) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(values, indent=indent) + "\n", encoding="utf-8")
