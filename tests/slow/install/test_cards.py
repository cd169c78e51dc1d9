"""A source build is for the cards that nvidia-smi shows. These tests only configure."""

import json
import re

import pytest
from installing import ROOT, path_with_driver, run

EVERY_CARD = {"compute_75", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120"}
NO_DRIVER = ("NVIDIA-SMI has failed. Driver 580.8 is not loaded.", 9)


@pytest.mark.parametrize(
    ("driver", "option", "variable", "expected"),
    [
        pytest.param(NO_DRIVER, "AUTO", "", set(), id="no driver"),
        pytest.param(("7.0\n",), "AUTO", "", set(), id="too old a card"),
        pytest.param(("8.6\n6.1\n8.6\n12.0\n",), "AUTO", "", {"sm_86", "sm_120"}, id="cards"),
        pytest.param(("99.0\n7.5\n",), "AUTO", "", {"compute_75", "sm_75"}, id="newer than nvcc"),
        pytest.param(("9.0\n",), "ON", "", {"sm_90"}, id="ON with a card"),
        pytest.param(NO_DRIVER, "ON", "", EVERY_CARD, id="ON with none"),
        pytest.param(("8.6\n",), "ALL", "", EVERY_CARD, id="ALL"),
        pytest.param(("8.6\n",), "OFF", "", set(), id="OFF"),
        pytest.param(NO_DRIVER, "AUTO", "89-real", {"sm_89"}, id="CUDAARCHS with no driver"),
        pytest.param(("8.6\n",), "AUTO", "89-real", {"sm_89"}, id="CUDAARCHS with another card"),
    ],
)
def test_nvcc_is_asked_for_the_right_code(tmp_path, nvcc, driver, option, variable, expected):
    options = ["-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-DHALFSTEP_MPI=OFF"]
    options += [] if option == "AUTO" else [f"-DHALFSTEP_CUDA={option}"]
    environment = {"CUDACXX": str(nvcc), "CUDAARCHS": variable}
    environment["PATH"] = path_with_driver(tmp_path, *driver)
    run("cmake", "-S", ROOT, "-B", "build", "-G", "Ninja", *options, cwd=tmp_path, **environment)

    commands = (tmp_path / "build" / "compile_commands.json").read_text()
    flags = " ".join(entry["command"] for entry in json.loads(commands))
    assert set(re.findall(r"\w+", " ".join(re.findall(r"code=\[(.*?)\]", flags)))) == expected
    assert ("absent.cpp" in flags) == (not expected)
