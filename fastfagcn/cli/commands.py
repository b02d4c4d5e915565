"""Each command calls one public function, and prints or writes what it returns."""

import json
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastfagcn.cli.progress import TrainingNotes, note
from fastfagcn.cli.text import (
    describe_confusion,
    describe_explanation,
    describe_info,
    describe_training,
    printable,
)
from fastfagcn.data import DataError, DataWarning, load_dataset, save_dataset
from fastfagcn.data.atomic import replacing
from fastfagcn.data.writing import check_table_path, write_table
from fastfagcn.progress import show_progress, stage
from fastfagcn.training import ranks
from fastfagcn.training.info import info
from fastfagcn.training.results.explain import explain, nothing_learned
from fastfagcn.training.results.predict import predict
from fastfagcn.training.runs.folder import RunFolder
from fastfagcn.training.train import train

DEFAULT_RUNS_FOLDER = "runs"
# Above this share of saturated gates, `explain` says that they tell little.
_MOSTLY_SATURATED = 0.5


def info_command(as_json: bool = False, **arguments: Any) -> None:
    facts = info(**arguments)
    _show(json.dumps(facts) if as_json else describe_info(facts))


def train_command(as_json: bool = False, **arguments: Any) -> None:
    result = train(out_under=DEFAULT_RUNS_FOLDER, progress=TrainingNotes(), **arguments)
    text = f"{describe_training(result)}\nsaved in {printable(str(result.folder))}"
    _show(json.dumps(result.as_dict()) if as_json else text)


def predict_command(out: str, **arguments: Any) -> None:
    check_table_path(out)
    _protect_inputs([Path(out)], arguments)
    table = predict(**arguments)
    if ranks.is_main() and (remark := write_table(table, out)):
        note(remark)
    _show(f"wrote {len(table):,} predictions to {printable(out)}")


def explain_command(
    out: str | None = None, suffix: str = "csv", as_json: bool = False, **arguments: Any
) -> None:
    if not ranks.is_main():
        return
    # matplotlib is slow to import, and no other command needs it.
    from fastfagcn.training.results.plots import plot_explanation

    folder = Path(arguments["folder"], "explain") if out is None else Path(out)
    paths = [folder / f"{name}.{suffix}" for name in ("edge_weights", "added_edges", "confusion")]
    _protect_inputs(paths, arguments)
    explanation = explain(**arguments)
    written, confusion = [], explanation.confusion
    counts = None if confusion is None else confusion.add_prefix("predicted_").reset_index()
    for path, table in zip(paths, (explanation.edges, explanation.added, counts), strict=True):
        if table is not None:
            if remark := write_table(table, path):
                note(remark)
            written.append(str(path))
    with stage("plotting"):
        for name, figure in plot_explanation(explanation).items():
            with replacing(folder / f"{name}.png") as draft:
                figure.savefig(draft, format="png")
            written.append(str(folder / f"{name}.png"))
    if explanation.classes_are_predicted:
        note("no edge joins two labelled nodes: the classes are the predicted ones")
    summary = explanation.summary()
    if explanation.edges is None:
        note(nothing_learned(explanation.model))
    if (saturated := summary.get("saturated") or 0) > _MOSTLY_SATURATED:
        note(
            f"{saturated:.0%} of the gates are saturated at -1 or 1, so their size tells little; "
            "--scaling columns, or more --weight-decay, may keep them in range"
        )
    lines = [describe_explanation(summary)] if summary else []
    lines += [] if confusion is None else describe_confusion(confusion)
    text = "\n".join([*lines, *(f"wrote {printable(path)}" for path in written)])
    matrix = None if confusion is None else confusion.to_dict("index")
    _show(json.dumps({**summary, "confusion": matrix, "files": written}) if as_json else text)


def prepare_command(data: str, out: str, **arguments: Any) -> None:
    if not ranks.is_main():
        return
    dataset = load_dataset(data, **arguments)
    for line in dataset.notes:
        note(line)
    save_dataset(dataset, out)
    _show(f"wrote {dataset.num_nodes:,} nodes and {dataset.num_edges:,} edges to {printable(out)}")


_COMMANDS: dict[str, Any] = {
    "info": info_command,
    "train": train_command,
    "predict": predict_command,
    "explain": explain_command,
    "prepare": prepare_command,
}


def run_command(name: str, arguments: dict[str, Any]) -> None:
    with show_progress() if ranks.is_main() else nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("always" if ranks.is_main() else "ignore", DataWarning)
        warnings.showwarning = lambda message, *_: note(f"warning: {message}")  # type: ignore[assignment]
        _COMMANDS[name](**arguments)


def _show(text: str) -> None:
    if ranks.is_main():
        tqdm.write(text)


def _protect_inputs(outputs: list[Path], arguments: dict[str, Any]) -> None:
    """Refuse to write over the data given now, the training data, or a run's history."""
    folder = RunFolder(arguments["folder"])
    source = folder.read_manifest().source
    named = (arguments.get("data"), arguments.get("nodes"), source.data, source.tables.nodes)
    inputs = [path for name in named if name and (path := Path(name).expanduser()).exists()]
    inputs += [file for path in inputs if path.is_dir() for file in path.iterdir() if file.is_file()]
    inputs += folder.path.glob("run-*/history.csv")
    for path in outputs:
        if path.exists() and any(map(path.samefile, inputs)):
            raise DataError(f"{path}: is one of the inputs; choose another --out")
