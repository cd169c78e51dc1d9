"""`import halfstep` loads nothing heavy, and torch.compile still leaves halfstep's code alone."""

import subprocess
import sys

import pytest

ADDED = """
import sys, torch
before = set(sys.modules)
import halfstep
print(*set(sys.modules) - before)
"""

COMPILED = """
import torch
{first}
import halfstep

graphs = []

def record(graph, inputs):
    graphs.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
    return graph

layer = halfstep.nn.DeferredLinear(2, 2, queue=halfstep.nn.GradientQueue())

@torch.compile(backend=record)
def forward(x):
    return layer(x.sin()).cos()

forward(torch.ones(2))
print(graphs)
"""


def output_of(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_import_loads_no_more_of_torch_and_no_other_large_package():
    packages = {name.partition(".")[0] for name in output_of(ADDED).split()}
    assert packages - sys.stdlib_module_names <= {"halfstep", "packaging"}


@pytest.mark.parametrize("first", ["", "import torch._dynamo"], ids=["after", "before"])
def test_the_compiler_stays_out_whenever_it_is_imported(first):
    assert output_of(COMPILED.format(first=first)) == "[['sin'], ['cos']]"
