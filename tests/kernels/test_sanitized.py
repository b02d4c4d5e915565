"""The kernels' tests again, on a build with ASan and UBSan in which CUDA kernels run on an emulator."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

from fastfagcn.kernels.backends import INSTRUCTION_SETS

ROOT = Path(__file__).parents[2]
SUITES = [
    "tests/ops/test_fa_aggregate.py",
    "tests/ops/test_fa_stack.py",
    "tests/ops/test_gated_aggregate.py",
    "tests/ops/test_batches.py",
    "tests/ops/test_sparse_products.py",
    "tests/ops/test_feature_dropout.py",
    "tests/kernels/test_listed_weights.py",
    "tests/kernels/test_plain_gather.py",
    "tests/graph/test_graph.py",
]
FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-strict-aliasing"

# The package finds this build in `sys.modules`, and so never loads the installed one.
RUNNER = """
import importlib.util, sys, pytest, torch
spec = importlib.util.spec_from_file_location("fastfagcn._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(sys.argv[2:]))
"""


def run(*command, **environment):
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_cpu_and_emulated_cuda_kernels_under_sanitizers():
    build = ROOT / "build" / "sanitized"
    cmake = shutil.which(
        "cmake", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    )
    options = {
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS": FLAGS,
        "FASTFAGCN_AVX512": "avx512" in INSTRUCTION_SETS,
        "FASTFAGCN_CUDA": "OFF",
        "FASTFAGCN_CUDA_EMULATOR": Path(__file__).parent / "emulator",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    run(cmake, "-S", ROOT, "-B", build, *(f"-D{name}={value}" for name, value in options.items()))
    run(cmake, "--build", build, "--parallel", str(os.cpu_count()))
    libraries = [run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    report = run(
        *(sys.executable, "-c", RUNNER, next(build.glob("_native*.so"))),
        *("-v", "-x", "--capture=sys", "-p", "no:cacheprovider", *SUITES),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=2",
        CUDA_VISIBLE_DEVICES="",
        FASTFAGCN_EMULATED_BUILD="1",
    )
    assert len(re.findall(r"\[emulated.*PASSED", report)) > 80
