"""Has the server that forks the ranks import the trainers once."""

import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
pytest.register_assert_rewrite("training")

import ranks  # noqa: E402

ranks.CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "halfstep.integrations._lightning",
        "halfstep.integrations._transformers",
        "transformers.models.gpt2.modeling_gpt2",
    ]
)
