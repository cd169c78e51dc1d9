"""These tests need the peers. scripts/check/peers.sh installs them and runs it all."""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="keep the peers' checkpoints in this folder")
