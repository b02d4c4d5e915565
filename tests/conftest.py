import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    # Triton reads this on import, and then runs its kernels on CPU tensors.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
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
