"""Fixtures that run one suite over every device and dtype."""

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers")

settings.register_profile(
    "halfstep",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("halfstep")

DEVICES = ["cpu"]


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session", params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(scope="session", params=["float16", "bfloat16"])
def half(request):
    """A dtype that needs a master."""
    return getattr(torch, request.param)


@pytest.fixture
def set_threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
