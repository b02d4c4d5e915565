"""An nvcc that will not do must not stop the default build. tests/check_installs.sh installs with one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Only the part of the build that looks for nvcc, since the rest takes seconds to configure.
PROJECT = f"""
cmake_minimum_required(VERSION 3.24)
project(finding NONE)
include("{HERE.parents[1]}/csrc/cuda/compiler.cmake")
message(STATUS "outcome: ${{FASTFAGCN_CUDA}}, ${{nvcc_problem}}")
"""
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def configure(folder, nvcc, choice):
    (folder / "CMakeLists.txt").write_text(PROJECT)
    environment = {name: value for name, value in os.environ.items() if name != "CUDAARCHS"}
    environment |= {"CUDACXX": str(nvcc), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["cmake", "-S", folder, "-B", folder / "build", f"-DFASTFAGCN_CUDA={choice}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@needs_nvcc
def test_an_nvcc_that_lacks_our_architectures_is_left_out(tmp_path):
    done = configure(tmp_path, HERE / "old_nvcc", "AUTO")
    assert done.returncode == 0 and "Building without the CUDA kernels" in done.stderr, done.stderr
    assert "outcome: OFF, fastfagcn was built without" in done.stdout and "sm_90" in done.stdout


def test_a_broken_nvcc_is_left_out_unless_cuda_is_demanded(tmp_path):
    broken = shutil.which("false")
    done = configure(tmp_path, broken, "AUTO")
    assert done.returncode == 0 and f"{broken} could not compile a test program" in done.stdout, done.stderr
    shutil.rmtree(tmp_path / "build")
    assert configure(tmp_path, broken, "ON").returncode != 0
