"""Fixtures that run one suite over every device and dtype."""

import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from ranks import HAS_GPU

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

DEVICES = ["cpu", "cuda", "cuda_offload"] if HAS_GPU else ["cpu"]


def pytest_generate_tests(metafunc):
    devices = getattr(metafunc.function, "rank_devices", ())
    if devices == ("cuda",) or (HAS_GPU and "cuda" in devices):
        metafunc.parametrize("rank_device", devices, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        devices = params.get("device"), params.get("rank_device")
        if "gpu" in item.fixturenames or any(str(name).startswith("cuda") for name in devices):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def rank_device(request, monkeypatch):
    """The device of the ranks that `on_ranks` starts in this test."""
    device = getattr(request, "param", "cpu")
    if device == "cuda" and not HAS_GPU:
        pytest.skip("there is no GPU")
    monkeypatch.setattr("ranks.DEVICE", device)


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return torch.device(request.param.removesuffix("_offload"))


@pytest.fixture(autouse=True)
def offload(request, monkeypatch):
    """Whether `helpers.adamw` offloads in this test, as it does on the device "cuda_offload"."""
    call = getattr(request.node, "callspec", None)
    offloads = call is not None and call.params.get("device") == "cuda_offload"
    monkeypatch.setattr("helpers.OFFLOAD", offloads)
    return offloads


@pytest.fixture(autouse=True)
def gpu_memory_goes_back():
    """Other processes share a card, and the emulator's kernels slow down with all that is held."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**25:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def gpu():
    """For what only a GPU can show."""
    if not HAS_GPU:
        pytest.skip("there is no GPU")
    return torch.device("cuda", torch.cuda.current_device())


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
