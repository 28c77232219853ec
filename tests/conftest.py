import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, and then runs it on CPU tensors.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests run side by side, and so do the servers that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
