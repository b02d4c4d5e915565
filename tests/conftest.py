import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import pretended_gpu
from tests.pretended_gpu.left_out import reason_to_leave_out

if not torch.cuda.is_available():
    # Triton reads this on import, and then runs its kernels on CPU tensors.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="run only the GPU tests, on a pretended GPU")


def pytest_configure(config):
    if config.getoption("--pretend-gpu"):
        config.add_cleanup(pretended_gpu.install())


def pytest_collection_modifyitems(config, items):
    if config.getoption("--pretend-gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("gpu")])
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if item.config.getoption("--pretend-gpu") and (reason := reason_to_leave_out(item.nodeid)):
        pytest.skip(f"not on a pretended GPU: {reason}")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public graphs, which is not part of the repository."""
    folder = Path(os.environ.get("FASTFAGCN_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "cora.npz").exists():
        pytest.skip(f"no public graphs in {folder}; set FASTFAGCN_DATA")
    return folder
