"""The helpers that need no other rank."""

import logging
import pickle
import re
import sys
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import halfstep
from halfstep import utils


def test_a_scratch_buffer_grows_and_is_used_again():
    pool = utils.ScratchPool()
    with torch.inference_mode():
        first = pool.get("a", (4, 5), torch.float32)
    smaller = pool.get("a", 6, torch.float32).copy_(torch.ones(6, requires_grad=True))
    assert (first.shape, smaller.data_ptr()) == ((4, 5), first.data_ptr())
    assert not pool.get("a", 6, torch.float32).requires_grad
    assert pool.get("b", 6, torch.float32).data_ptr() != first.data_ptr()
    assert pool.get("a", 6, torch.float16).data_ptr() != first.data_ptr()
    assert pool.get("a", 100, torch.float32).shape == (100,)
    assert pool.nbytes == 400 + 24 + 12
    pool.clear()
    assert pool.nbytes == 0
    with pytest.raises(halfstep.ArgumentError, match="negative"):
        pool.get("a", (-1, -1), torch.float32)


@pytest.mark.parametrize("keep_graph", [True, False])
@pytest.mark.parametrize("part", [True, False])
def test_a_viewless_tensor_lets_its_base_be_freed(keep_graph, part):
    leaf = torch.ones(100, requires_grad=True)
    base = leaf * 2
    alive, memory = weakref.ref(base), StorageWeakRef(base.untyped_storage())
    view = base[:10] if part else base.view(10, 10)
    del base
    assert not memory.expired()
    viewless = utils.assert_viewless(utils.make_viewless(view, keep_graph=keep_graph))
    assert torch.equal(viewless, view)
    assert (viewless.data_ptr() == view.data_ptr()) != part
    del view
    assert alive() is None
    assert memory.expired() == part

    loss = viewless.sum()
    utils.replace_data(viewless, torch.empty(viewless.shape))
    assert memory.expired()
    loss.backward()
    assert leaf.grad.sum() == 2 * viewless.numel() if keep_graph else leaf.grad is None


def test_a_view_is_refused_where_it_would_keep_its_base():
    whole = torch.zeros(4)
    assert utils.make_viewless(whole) is whole
    with pytest.raises(halfstep.ArgumentError, match=r"at 'a' at 1 of shape \[2\].*\[4\]"):
        utils.assert_viewless({"a": [None, whole[:2]]})
    with pytest.raises(halfstep.ArgumentError, match="is a view"):
        utils.replace_data(whole[:2], torch.ones(2))
    with pytest.raises(halfstep.ArgumentError, match="float16"):
        utils.replace_data(whole, whole.half())


def test_a_handoff_lets_the_callee_free_its_argument():
    def callee(box):
        return weakref.ref(box.take())() is None

    box = utils.Handoff(torch.zeros(3))
    assert callee(box)
    with pytest.raises(halfstep.ArgumentError, match="taken"):
        box.take()


def test_unwrapping_follows_module_chains():
    model, outer, other = nn.Linear(2, 2), nn.Module(), nn.Module()
    outer.module, outer.in_features = torch.compile(model), "outer"
    other.module, other.head = model, nn.ReLU()
    assert utils.unwrap([outer, model, other]) == [model, model, other]
    assert utils.find_attribute(outer, "in_features") == "outer"
    assert utils.find_attribute(outer, "out_features") == 2
    assert utils.find_attribute(outer, "absent", None) is None
    with pytest.raises(halfstep.ArgumentError, match=r"'absent'.*Module, .*Linear"):
        utils.find_attribute(outer, "absent")


def test_a_plain_tensor_is_its_own_local_and_full_view():
    tensor = torch.zeros(2)
    assert utils.local(tensor) is utils.full(tensor) is tensor
    assert utils.data_group(tensor) is None


def test_division_is_exact_or_names_both_numbers():
    assert utils.divide(12, 4) == 3
    for denominator in (5, 0):
        with pytest.raises(ValueError, match=rf"12 \(heads\) is not divisible by {denominator}"):
            utils.divide(12, denominator, "heads")


def test_a_lone_process_logs_from_the_callers_line(caplog):
    logger = logging.getLogger("test")
    utils.log_on_rank(logger, logging.WARNING, "%d %%", 5, rank=3)
    utils.log_per_stage(logger, logging.WARNING, "stage", groups=[None])
    assert [record.message for record in caplog.records] == ["5 %", "stage"]
    assert {record.pathname for record in caplog.records} == {__file__}


@pytest.fixture
def release(monkeypatch):
    return lambda text: monkeypatch.setitem(sys.modules, "thing", SimpleNamespace(__version__=text))


@pytest.mark.parametrize(
    ("found", "minimum", "strict", "lenient"),
    [
        ("2.10.0", "2.9", True, True),
        ("2.6.0+cpu", "2.6.0+cu124", True, True),
        ("2.6.0.post1", "2.6", True, True),
        ("2.5.1+cu130", "2.6", False, False),
        ("2.6.0a0+git1234", "2.6", False, True),
        ("2.6.0.dev20240101", "2.6", False, True),
        ("2.7.0rc1", "2.6", True, True),
        ("2.6.0rc1", "2.6.0rc2", False, False),
    ],
)
def test_versions_compare_as_pip_orders_them(release, found, minimum, strict, lenient):
    release(found)
    assert utils.has_version("thing", minimum) == strict
    assert utils.has_version("thing", minimum, prereleases=True) == lenient


def test_a_required_version_names_what_is_there():
    utils.require_version("pytest-timeout", "0.1")
    with pytest.raises(halfstep.UnavailableError, match=r"Flying needs torch 99 .* and 2\."):
        utils.require_version("torch", "99", "Flying")
    with pytest.raises(ImportError, match="none is installed"):
        utils.require_version("no-such-package", "1")
    for bad in (2.1, "new"):
        with pytest.raises(halfstep.Error, match="version"):
            utils.has_version("torch", bad)


@utils.experimental("1.2", package="thing")
@utils.renamed(size="width")
class Novel:
    def __init__(self, width=1):
        self.width = width

    @staticmethod
    def helper():
        return 2


def test_what_is_experimental_is_off_until_enabled():
    function = utils.experimental("0.1")(lambda: 3)
    with utils.enable_experimental():
        assert (pickle.loads(pickle.dumps(Novel())).width, Novel.helper(), function()) == (1, 2, 3)
    for call in (Novel, Novel.helper, function):
        with pytest.raises(halfstep.UnavailableError, match="enable_experimental"):
            call()


@pytest.mark.parametrize(("now", "count"), [("1.4.9", 0), ("1.5.0", 1), ("2.0", 1)])
def test_it_warns_once_when_three_minor_versions_old(release, now, count):
    release(now)
    function = utils.experimental("1.2", package="thing")(lambda: None)
    with utils.enable_experimental(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
        function()
    assert [warning.filename for warning in caught] == [__file__] * count


def test_a_renamed_argument_still_works():
    function = utils.renamed(size="width")(lambda width=1: width)
    with pytest.warns(FutureWarning, match="'size'.*'width'"), utils.enable_experimental():
        assert function(size=2) == Novel(size=2).width == 2
    with pytest.raises(TypeError, match="both"):
        function(size=2, width=3)
    with pytest.raises(halfstep.ArgumentError, match="'height'"):
        utils.renamed(size="height")(function)


def test_each_helper_has_an_entry_in_the_manual():
    page = (Path(__file__).parents[3] / "docs" / "reference" / "python.md").read_text()
    entries = re.findall(r"^### `halfstep\.(?:utils|nn)\.(\w+)`$", page, re.MULTILINE)
    assert set(utils.__all__ + halfstep.nn.__all__) <= set(entries)
