"""The command line. torch is imported only after the arguments are parsed, so that help is quick."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from fastfagcn.cli.parser import parse_arguments
from fastfagcn.training.errors import DivergedError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # Arrow's own allocator reserves 128 MiB or more for the smallest table, and `ulimit` counts that as used.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        status = _run(words)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, MemoryError, DivergedError) as error:
        return _fail(str(error) or "out of memory")
    except KeyboardInterrupt:
        _fail("interrupted" + ("; add --resume to continue" if words[:1] == ["train"] else ""))
        return _INTERRUPTED
    return status


def _run(words: list[str]) -> int:
    if words[:1] == ["bench"]:
        # The repository's bench/ has this name once it is installed.
        return import_module("fastfagcn.bench.__main__").main(words[1:])
    arguments = parse_arguments(words)
    command = arguments.pop("command")
    if command == "doctor":
        from fastfagcn.cli.doctor import doctor_command

        return doctor_command(**arguments)
    # Ask torch for huge pages, since on a large graph faulting in small ones can take a third of a step.
    # Mini-batches take more memory with huge pages, so they are left out. So is a resumed run, whose settings
    # have not been read yet.
    trains_whole_graph = command == "train" and not (arguments.get("batch_size") or arguments.get("resume"))
    if trains_whole_graph and os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from fastfagcn.cli.commands import run_command

    run_command(command, arguments)
    return 0


def _fail(message: str) -> int:
    print(f"fastfagcn: error: {message}", file=sys.stderr)
    return 1
