import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def nvcc():
    found = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    found = found or shutil.which("/usr/local/cuda/bin/nvcc")
    if found is None:
        pytest.skip("nvcc is missing")
    return Path(found)
