"""Has the ranks' server import each host once, and only those whose tests are to run."""

import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

import ranks


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # The server does not get this process's sys.path.
    folders = [os.path.dirname(__file__), os.path.dirname(ranks.__file__), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    on_ranks = {item.module for item in items if hasattr(item.function, "rank_devices")}
    hosts = [name for module in on_ranks for name in getattr(module, "PRELOAD", ())]
    ranks.CONTEXT.set_forkserver_preload(["pytest", "halfstep", *hosts])
