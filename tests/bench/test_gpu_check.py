"""As much of bench/gpu_check.sh as can run without a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from bench.cases import Scope

ROOT = Path(__file__).parents[2]


def test_the_first_peers_compile_before_the_extension_is_built(tmp_path):
    for folder in ("bench", "fastfagcn"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    # Without this file, an editable installation would supply its own extension.
    (tmp_path / "fastfagcn" / "_native.py").write_text("raise ImportError('not built yet')")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "JOBS": "1"}
    environment["TORCHDYNAMO_DISABLE"] = "1"  # The compiler is slow, and only the imports matter here.
    options = ["--device=cpu", "--on=skewed-10k", "--width=8"]
    command = [tmp_path / "bench" / "gpu_check.sh", tmp_path / "results", "bench", "--", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert re.search(r"== compile: passed .*: \d+ passed", done.stdout), done.stdout
    assert done.returncode == 1 and "not built yet" in done.stderr


def test_the_default_models_main_candidates_are_measured(pytestconfig):
    pytestconfig.addinivalue_line("markers", "plan: see bench/conftest.py")
    from bench.test_models import _model_options, plan_training

    script = (ROOT / "bench" / "gpu_check.sh").read_text()
    groups = "".join(re.findall(r"^groups\+?=(.*)", script, re.MULTILINE)).split(",")
    cases = [case for case, _ in plan_training(Scope("standard", "cuda")) if case.group in groups]
    assert {"fagcn", "residual"} <= {_model_options(case)["model"] for case in cases}
