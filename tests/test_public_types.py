"""The public names load lazily, and yet type checkers see what each one is."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastfagcn

INIT = Path(fastfagcn.__file__)


def test_type_checkers_and_the_lazy_loader_have_the_same_list():
    statements = ast.parse(INIT.read_text(encoding="utf-8")).body
    (branch,) = (node for node in statements if isinstance(node, ast.If))
    imported = {alias.asname: f"{node.module}.{alias.name}" for node in branch.body for alias in node.names}
    assert imported == {name: f"fastfagcn.{home}.{name}" for name, home in fastfagcn._HOMES.items()}


@pytest.mark.slow
def test_mypy_sees_each_names_type_and_refuses_a_misspelt_one(tmp_path):
    """It runs at the root of the repository, and so takes seconds once `mypy` has filled the cache there."""
    pytest.importorskip("mypy")
    names = fastfagcn.__all__
    lines = ["import fastfagcn as ff", *(f"reveal_type(ff.{name})" for name in names), "ff.FACnov"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=INIT.parents[1], capture_output=True, text=True).stdout
    types = re.findall(r'user\.py:\d+: note: Revealed type is "(.*)"$', report, re.MULTILINE)
    assert len(types) == len(names), report
    # The second form is what a decorator without annotations leaves of a function.
    vague = re.compile(r"Any$|def \(\*(\w+: )?Any, \*\*(\w+: )?Any\) -> Any$")
    assert {name: kind for name, kind in zip(names, types, strict=True) if vague.match(kind)} == {}
    assert f'user.py:{len(lines)}: error: Module has no attribute "FACnov"' in report
