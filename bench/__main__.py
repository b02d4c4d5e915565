"""Measure fastfagcn beside its peers, and report the results.

fastfagcn bench [DATA] [options]     measure, save and print a report
fastfagcn bench compile [options]    fill torch.compile's cache for those options, in parallel
fastfagcn bench report FILE          tables, plots and comparisons from saved results

Unless you choose a set, groups, peers or tests, it measures an overview in about a minute.
"""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from fastfagcn.cli.data_options import add_table_options

from .options import add_run_options, matches, patterns
from .ratios import groups_of
from .report import comparison, report
from .results import new_path, read_run

_FOLDER = Path(__file__).parent
_NOTHING_RAN = (4, 5)  # pytest's exit codes for bad usage and for no tests
_TOOLS = {"psutil": "psutil", "pytest": "pytest", "pytest-benchmark": "pytest_benchmark"}  # and their modules
# The overview is the quick set's main groups, without the peers that take minutes to compile.
_OVERVIEW_GROUPS = ["layer", "drop-in", "gcn", "gat", "training", "inference"]
_OVERVIEW_PEERS = ["!*compiled*"]


def main(arguments: list[str]) -> int:
    command = {"report": _report, "compile": _compile}.get(arguments[0]) if arguments else None
    return command(arguments[1:]) if command else _measure(arguments)


def _measure(arguments: list[str]) -> int:
    options, for_pytest = _parse_run(_run_parser(""), arguments, _TOOLS)
    is_overview = not (options.set or options.group or options.peer or _chooses_tests(for_pytest))
    if is_overview:
        options.group, options.peer = _OVERVIEW_GROUPS, _OVERVIEW_PEERS
    options.set = options.set or "quick"
    options.out = options.out or new_path(options.set)
    status = _run_pytest(options, for_pytest)
    if status not in _NOTHING_RAN and options.out.is_file() and (run := read_run(options.out)).cases:
        print(f"\n{report(run, groups_of(run))}")
        if is_overview:
            print("This overview leaves out most groups and compiled PyG; `--set quick` has them.")
        print(f"Saved in {options.out}")
    return status


def _compile(arguments: list[str]) -> int:
    parser = _run_parser(" compile")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes to use")
    options, for_pytest = _parse_run(parser, arguments, _TOOLS | {"pytest-xdist": "xdist"})
    jobs = vars(options).pop("jobs")
    return _run_pytest(options, ["--compile-only", f"--numprocesses={jobs}", "--dist=loadgroup", *for_pytest])


def _report(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("fastfagcn bench report", description="Print saved results as Markdown.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--against", type=Path, metavar="FILE", help="compare with this earlier run")
    parser.add_argument("--group", type=patterns, metavar="NAME,...", help="only these groups")
    parser.add_argument("--memory", action="store_true", help="add tables of every contender's peak memory")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="also write plots there")
    parser.add_argument("--format", choices=("svg", "png", "pdf"), default="svg", help="of the plots")
    options = parser.parse_args(arguments)
    try:
        run = read_run(options.file)
        groups = {name: group for name, group in groups_of(run).items() if matches(name, options.group)}
        if not groups:
            parser.error(f"nothing to report; the groups in {options.file} are {list(groups_of(run))}")
        if options.against:
            print(comparison(read_run(options.against), run, groups), end="")
        else:
            print(report(run, groups, all_memory=options.memory), end="")
        if options.plots:
            from .plots import save_plots

            paths = save_plots(run, groups, options.plots, options.format)
            print(f"Wrote {len(paths)} plots to {options.plots}", file=sys.stderr)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


def _run_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"fastfagcn bench{command}",
        description=__doc__,
        epilog="Any other --option or --option=value, and any of the files bench/test_*.py, goes to pytest.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "own", metavar="DATA", nargs="?", help="your graph, as for train (default: generated ones)"
    )
    add_run_options(parser.add_argument)
    parser.add_argument("-k", metavar="EXPRESSION", help="only the cases whose names match, as in pytest")
    add_table_options(parser)
    parser.set_defaults(set=None)
    return parser


def _parse_run(
    parser: argparse.ArgumentParser, arguments: list[str], tools: dict[str, str]
) -> tuple[argparse.Namespace, list[str]]:
    """The suite's own options, and the arguments that are left for pytest."""
    files = list(filter(_is_test_file, arguments))
    options, for_pytest = parser.parse_known_args([word for word in arguments if word not in files])
    if missing := [tool for tool, module in tools.items() if not find_spec(module)]:
        parser.exit(1, f"{parser.prog} needs the `bench` extra: pip install {' '.join(missing)}\n")
    if own := vars(options).pop("own"):
        # A folder of the user's may have the name of a public graph, such as squirrel.
        options.on = [os.path.join(".", own) if os.path.exists(own) else own, *(options.on or ())]
    if tables := {name: value for name in _table_option_names() if (value := vars(options).pop(name))}:
        options.tables = json.dumps(tables)
    if expression := vars(options).pop("k"):
        for_pytest += ["-k", expression]
    return options, [*files, *for_pytest]


def _table_option_names() -> list[str]:
    parser = argparse.ArgumentParser()
    add_table_options(parser)
    return list(vars(parser.parse_args([])))


def _is_test_file(word: str) -> bool:
    return word.partition("::")[0].endswith(".py") and not word.startswith("-")


def _chooses_tests(for_pytest: list[str]) -> bool:
    return "-k" in for_pytest or any(map(_is_test_file, for_pytest))


def _run_pytest(options: argparse.Namespace, for_pytest: list[str]) -> int:
    import pytest

    # Written as --name=value, since pytest would look for tests and settings beside a path that stands alone.
    shared = [f"--on={graph}" for graph in options.on or ()]
    for name, value in vars(options).items():
        if name != "on" and value is not None:
            shared.append(f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
    quiet = ["-q", "-rs", "--tb=short", "--disable-warnings", "--benchmark-quiet", "-p", "no:cacheprovider"]
    quiet.append("--benchmark-storage=.")  # or it would leave an empty .benchmarks behind
    folder = [] if any(map(_is_test_file, for_pytest)) else [str(_FOLDER)]
    # Standard output is left to the report, or to the list of cases.
    with redirect_stdout(sys.stdout if "--collect-only" in for_pytest else sys.stderr):
        status = pytest.main([*folder, *quiet, *shared, *for_pytest])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        print("No case matches. To list a set's cases, give --set and --collect-only.", file=sys.stderr)
    return int(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
