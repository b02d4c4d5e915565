"""How much of the host's memory this process may use."""

import os
import re
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PROCESS = Path("/proc/self")
# Where a control group states its limit: version 2, version 1, and version 1's least limit among the group's
# ancestors, which a container cannot see for itself.
_LIMIT_PATTERNS = {
    "memory.max": r"^(\d+)",
    "memory.limit_in_bytes": r"^(\d+)",
    "memory.stat": r"hierarchical_memory_limit (\d+)",
}
# Sampled training has about five large arrays alive at once.
_SHARE_OF_MEMORY = 1 / 16


def machine_memory() -> int:
    """The memory of the machine, or the limit of this process's container, Slurm job or systemd unit."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits(_PROCESS)])


@cache
def _cgroup_limits(process: Path) -> list[int]:
    return [
        int(limit)
        for folder in _cgroup_folders(process)
        for name, pattern in _LIMIT_PATTERNS.items()
        for limit in re.findall(pattern, _text_of(folder / name))
    ]


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """The folders of the process's control groups for memory, and those of their visible ancestors."""
    groups: dict[str | None, Path] = {}
    for line in _text_of(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), Path(group))  # Version 2 names no controller.
    for line in _text_of(process / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        controller = {"cgroup2": "", "cgroup": "memory" if "memory" in options.split(",") else None}.get(kind)
        if controller in groups:
            # A mount may show only the groups under its root, as in a container.
            own, top = groups[controller], _unescaped(root)
            inside = own.relative_to(top) if own.is_relative_to(top) else Path()
            yield from (_unescaped(mount_point) / folder for folder in (inside, *inside.parents))


def _unescaped(path: str) -> Path:
    """The list of mounts writes a space or a backslash as an octal escape."""
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path))


def _text_of(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # Each version has only its own files, and only Linux has any.
        return ""


def local_ranks() -> int:
    """How many processes torchrun has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def host_memory() -> int:
    """This process's share of the machine's memory, or its RLIMIT_DATA if that is less."""
    share = machine_memory() // local_ranks()
    cap = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return share if cap == resource.RLIM_INFINITY else min(share, cap)


def spare_bytes() -> int:
    """How much memory one large array, or one queue of batches, may take."""
    return int(_SHARE_OF_MEMORY * host_memory())


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
