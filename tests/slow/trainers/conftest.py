"""Runs the trainers on a GPU if there is one, and has the ranks' server import them once."""

import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
pytest.register_assert_rewrite("training")

import ranks  # noqa: E402

ranks.DEVICE = "cuda" if ranks.HAS_GPU else "cpu"
ranks.CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "halfstep.integrations._lightning",
        "halfstep.integrations._transformers",
        "torch.distributed.fsdp",
        "transformers.models.gpt2.modeling_gpt2",
    ]
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items if ranks.HAS_GPU else ():
        if item.path.is_relative_to(os.path.dirname(__file__)):
            item.add_marker(pytest.mark.gpu)
