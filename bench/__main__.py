"""Measure fastfagcn beside its peers, and report the results.

python -m bench [options]            measure, save and print a report
python -m bench compile [options]    fill torch.compile's cache for those options, in parallel
python -m bench report FILE          tables, plots and comparisons from saved results
"""

import argparse
import os
import sys
from pathlib import Path

from bench.options import add_run_options, matches, patterns
from bench.ratios import groups_of
from bench.report import comparison, report
from bench.results import new_path, read_run

_FOLDER = Path(__file__).parent
_NOTHING_RAN = (4, 5)  # pytest's exit codes for bad usage and for no tests


def main(arguments: list[str]) -> int:
    command = {"report": _report, "compile": _compile}.get(arguments[0]) if arguments else None
    return command(arguments[1:]) if command else _measure(arguments)


def _measure(arguments: list[str]) -> int:
    options, for_pytest = _run_parser("").parse_known_args(arguments)
    options.out = options.out or new_path(options.set)
    status = _run_pytest(options, for_pytest)
    if status not in _NOTHING_RAN and options.out.is_file() and (run := read_run(options.out)).cases:
        print(f"\n{report(run, groups_of(run))}\nSaved in {options.out}")
    return status


def _compile(arguments: list[str]) -> int:
    parser = _run_parser(" compile")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes to use")
    options, for_pytest = parser.parse_known_args(arguments)
    jobs = vars(options).pop("jobs")
    return _run_pytest(options, ["--compile-only", f"--numprocesses={jobs}", "--dist=loadgroup", *for_pytest])


def _report(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench report", description="Print saved results as Markdown.")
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
            from bench.plots import save_plots

            paths = save_plots(run, groups, options.plots, options.format)
            print(f"Wrote {len(paths)} plots to {options.plots}", file=sys.stderr)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


def _run_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m bench{command}",
        description=__doc__,
        epilog="Any other argument, such as -k or one of the files bench/test_*.py, goes to pytest.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_run_options(parser.add_argument)
    return parser


def _run_pytest(options: argparse.Namespace, for_pytest: list[str]) -> int:
    import pytest

    # Written as --name=value, since pytest would look for tests and settings beside a path that stands alone.
    shared = [f"--on={graph}" for graph in options.on or ()]
    for name, value in vars(options).items():
        if name != "on" and value is not None:
            shared.append(f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
    quiet = ["-q", "-rs", "--tb=short", "--disable-warnings", "--benchmark-quiet", "-p", "no:cacheprovider"]
    folder = [] if any(part.endswith(".py") and part[0] != "-" for part in for_pytest) else [str(_FOLDER)]
    status = pytest.main([*folder, *quiet, *shared, *for_pytest])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        print("No case matches. To list a set's cases, give --collect-only and no filter.", file=sys.stderr)
    return int(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
