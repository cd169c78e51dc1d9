"""These tests need the peers. scripts/check/peers.sh installs them and runs it all."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python" / "distributed"))


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="keep the peers' checkpoints in this folder")
