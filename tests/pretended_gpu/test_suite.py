"""Without a GPU, a plain run of pytest also runs the tests marked `gpu`, on the pretended one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.pretended_gpu import OBSTACLE

ROOT = Path(__file__).parents[2]
# Each part has a process of its own, so that several workers can share them. Another takes all the rest.
PARTS = ["tests/nn", "tests/ops", "tests/training", "tests/pretended_gpu"]
REST = ["tests", *(f"--ignore={part}" for part in PARTS)]


@pytest.mark.slow
@pytest.mark.skipif(bool(OBSTACLE), reason=OBSTACLE)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU runs these tests")
@pytest.mark.parametrize("arguments", [*([part] for part in PARTS), REST], ids=[*PARTS, "the rest"])
def test_the_gpu_tests_pass_on_a_pretended_gpu(arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--pretend-gpu", "-p", "no:cacheprovider"]
    run = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=1200)
    # pytest also succeeds if it has skipped every test.
    assert run.returncode == 0 and re.search(r"\d+ passed", run.stdout), run.stdout + run.stderr
