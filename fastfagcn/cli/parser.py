"""Commands and options. Only what the user gives is passed on, so the defaults live with the functions."""

import argparse
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any

from fastfagcn import __version__
from fastfagcn.cli.data_options import add_table_options
from fastfagcn.training.models import AUTO, BUILT_IN, MODELS
from fastfagcn.training.settings import Settings, presets, users_of

_DATA_HELP = "an edge list, an .npz file, a data folder, or the name of a PyG data set"
_GENERATED = "a small generated graph"
_MEMORY_SETTINGS = ("model", "hidden", "layers", "recompute")


def parse_arguments(argv: Sequence[str]) -> dict[str, Any]:
    words = list(argv)
    if "--fanout" in words[:-1]:
        # argparse would take a value such as -1,10 for an option.
        place = words.index("--fanout")
        words[place : place + 2] = ["=".join(words[place : place + 2])]
    parser = build_parser()
    known, rest = parser.parse_known_args(words)
    arguments = vars(known)
    # Older versions of argparse give up on DATA once an option has followed RUN_DIR.
    if rest and not rest[0].startswith("-") and "data" not in arguments:
        arguments["data"] = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastfagcn",
        description="Classify the nodes of a graph with FAGCN, GNN-SATA or their baselines.",
        epilog="Try `fastfagcn train`, which needs no data, and `fastfagcn COMMAND --help`.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=text, description=text, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )

    _add_info(add_command("info", "describe a graph, the backend, and the memory that training needs"))
    _add_train(add_command("train", "train a model and report its test score"))
    _add_predict(add_command("predict", "write each node's class and probabilities"))
    _add_explain(add_command("explain", "write and plot what the model learned about each edge"))
    _add_prepare(add_command("prepare", "save a graph in a form that opens at once, memory-mapped"))
    _add_doctor(add_command("doctor", "check every kernel on this machine against the reference"))
    # Only listed here: `main` hands its arguments to the benchmark suite, which has its own parser.
    add_command("bench", "measure the speed beside PyG and other peers, on this machine and your graph")
    return parser


def _add_info(parser: argparse.ArgumentParser) -> None:
    _add_data(parser, _GENERATED)
    _add_device(parser)
    _add_json(parser)
    group = parser.add_argument_group("settings for the memory estimate")
    group.add_argument("--preset", metavar="NAME", help="as for train")
    for spec in fields(Settings):
        if spec.name in _MEMORY_SETTINGS:
            _add_setting(group, spec)


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DATA] [options]"
    _add_data(parser, _GENERATED)
    models_of = _models_by_value({model: ", ".join(names) for model, names in presets().items()})
    listed = "; ".join(f"for {models}: {names}" for names, models in models_of.items())
    parser.add_argument("--preset", metavar="NAME", help=f"tuned settings, which options override; {listed}")
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: a new one in ./runs)")
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --out, or the last in ./runs"
    )
    _add_device(parser)
    _add_json(parser)
    groups: dict[str, Any] = {}
    for spec in fields(Settings):
        users = [model for model in users_of(spec) if model in BUILT_IN]
        title = "settings" if users == BUILT_IN else f"settings of {', '.join(users)}"
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        _add_setting(groups[title], spec)


def _add_predict(parser: argparse.ArgumentParser) -> None:
    _add_saved_model(parser)
    parser.add_argument("--out", metavar="FILE", required=True, help="a .csv, .tsv or .parquet file to write")
    parser.add_argument("--batch-size", type=int, metavar="N", help="save memory: N nodes at a time")


def _add_explain(parser: argparse.ArgumentParser) -> None:
    _add_saved_model(parser)
    parser.add_argument("--out", metavar="DIR", help="where to write (default: RUN_DIR/explain)")
    parser.add_argument(
        "--format", dest="suffix", choices=("csv", "tsv", "parquet"), help="of the tables (default: csv)"
    )
    parser.add_argument(
        "--added", type=int, metavar="N", help="how many of SATA's new edges (default: 10000)"
    )
    _add_json(parser)


def _add_prepare(parser: argparse.ArgumentParser) -> None:
    _add_data(parser, None)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new folder, to give as DATA later")


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: every device)")
    _add_json(parser)


def _add_saved_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN_DIR", help="the folder that train wrote")
    _add_data(parser, "the training data")
    parser.add_argument(
        "--known-labels", action="store_true", help="show DATA's labels to a model that reads labels"
    )
    parser.add_argument(
        "--same-graph",
        action=argparse.BooleanOptionalAction,
        help="whether DATA's ids mean the same nodes as in training (default: its edges and features tell)",
    )
    parser.add_argument("--run", type=int, metavar="K", help="which run (default: the best on validation)")
    _add_device(parser)


def _add_data(parser: argparse.ArgumentParser, default: str | None) -> None:
    if default is None:
        parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    else:
        parser.add_argument("data", metavar="DATA", nargs="?", help=f"{_DATA_HELP} (default: {default})")
    add_table_options(parser)


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def _add_setting(group: Any, spec: Field) -> None:
    kind, text = spec.metadata["kind"], spec.metadata["help"]
    if spec.name == "model":
        text += f" (default: {AUTO})"
    elif spec.default is not None:
        own = {model: MODELS[model].defaults.get(spec.name, spec.default) for model in BUILT_IN}
        others = [
            f"{value} for {models}"
            for value, models in _models_by_value(own).items()
            if value != spec.default
        ]
        default = ("on" if spec.default else "off") if kind is bool else str(spec.default)
        text += f" (default: {'; '.join([default, *others])})"
    how: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        str: {"choices": [AUTO, *BUILT_IN] if spec.name == "model" else spec.metadata.get("choices")},
        tuple: {"type": _counts, "metavar": "N,N"},
    }
    group.add_argument("--" + spec.name.replace("_", "-"), help=text, **how[kind])


def _models_by_value(values: dict[str, Any]) -> dict[Any, str]:
    """For each value, the models that have it, as text."""
    return {
        value: ", ".join(model for model in values if values[model] == value) for value in values.values()
    }


def _counts(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 15,10, got {text!r}") from None
