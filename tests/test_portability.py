"""Nothing that only Linux has is required. tests/check_machines.sh checks other compilers and processors."""

import subprocess
import sys
from pathlib import Path

import fastfagcn

# torch is imported first, since its build for Linux may rely on Linux.
WITHOUT_LINUX = """
import mmap, os, sys

sys.modules["triton"] = None
import torch

ONLY_ON_LINUX = {
    os: "sched_getaffinity sched_setaffinity posix_fallocate posix_fadvise fdatasync memfd_create",
    mmap: "MADV_HUGEPAGE MADV_NOHUGEPAGE MADV_DONTFORK MAP_POPULATE",
}
for module, names in ONLY_ON_LINUX.items():
    for name in names.split():
        vars(module).pop(name, None)


def hide_linux_folders(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "No such file or directory", str(arguments[0]))


sys.addaudithook(hide_linux_folders)

import fastfagcn
from fastfagcn.cli import main
from fastfagcn.sampling import scratch

assert "triton" not in fastfagcn.available_backends()
scratch.spare_bytes = lambda: 0  # so that the sampler's arrays go to files
whole, sampled, predictions = (os.path.join(sys.argv[1], name) for name in ("whole", "sampled", "out.csv"))
assert main(["train", "--epochs=2", "--device=cpu", "--out", whole]) == 0
assert main(["train", "--epochs=1", "--device=cpu", "--batch-size=512", "--out", sampled]) == 0
assert main(["predict", whole, "--device=cpu", "--out", predictions]) == 0
"""


def test_training_and_prediction_without_linuxs_calls_folders_and_triton(tmp_path):
    command = [sys.executable, "-c", WITHOUT_LINUX, tmp_path]
    done = subprocess.run(command, cwd=Path(fastfagcn.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "out.csv").exists(), done.stderr
