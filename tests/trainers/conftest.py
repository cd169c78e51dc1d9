"""Shares the launcher of tests/python/distributed, and has its server import the trainers once."""

import os
import sys
from pathlib import Path

import pytest

os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
sys.path.append(str(Path(__file__).parents[1] / "python" / "distributed"))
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
