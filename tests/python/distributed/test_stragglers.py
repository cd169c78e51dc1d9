"""Stragglers with no process group."""

import pytest
import torch

import halfstep


def test_a_report_comes_every_so_many_steps_with_nested_and_repeated_sections(device):
    timer = halfstep.Stragglers(every=3, device=device)
    reports = []
    for _ in range(6):
        with timer.section("outer", work=100):
            for _ in range(2):
                with timer.section("inner"):
                    torch.ones(1000, device=device).sum()
            with timer.section("sync", waits=True):
                torch.ones(1000, device=device).sum()
        reports.append(timer.step())
    assert [r and (r.step, r.steps) for r in reports] == [None, None, (3, 3), None, None, (6, 3)]
    report = reports[-1]
    assert list(report.sections) == ["outer", "inner", "sync"]
    outer, inner, sync = report.sections.values()
    assert outer.seconds.max > inner.seconds.max > 0
    assert outer.throughput.median == pytest.approx(100 / outer.seconds.median)
    assert inner.throughput is None
    assert sync.waits
    assert report.waiting == [sync.seconds.median]
    assert report.slow == []
    assert "sync (waits)" in str(report)


def test_an_exception_ends_its_sections():
    timer = halfstep.Stragglers(every=0)
    with pytest.raises(KeyError), timer.section("a", waits=True), timer.section("b"):
        raise KeyError
    with timer.section("c"):
        pass
    assert [section.waits for section in timer.report().sections.values()] == [True, True, False]
    assert timer.report() is None


def test_steps_and_switches_may_come_inside_a_section():
    timer = halfstep.Stragglers(every=1)
    with timer.section("epoch"):
        assert [list(timer.step().sections) for _ in range(2)] == [["epoch"]] * 2
        timer.enabled = False
        with timer.section("unseen"):
            assert timer.step() is None
            timer.enabled = True
    with timer.section("seen"):
        pass
    assert list(timer.step().sections) == ["seen"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("every", -1),
        ("every", 1.5),
        ("ratio", 1),
        ("margin", torch.nan),
        ("patience", 0),
        ("device", "meta"),
        ("optimizer", "adamw"),
    ],
)
def test_bad_settings_are_named(key, value):
    with pytest.raises(halfstep.Error, match=key):
        halfstep.Stragglers(**{key: value})


@pytest.mark.parametrize(
    ("name", "work", "cause"),
    [("", None, "name"), (3, None, "name"), ("a", -1, "work"), ("a", "many", "work")],
)
def test_a_bad_section_is_refused_and_leaves_no_trace(name, work, cause):
    timer = halfstep.Stragglers()
    with pytest.raises(halfstep.Error, match=cause), timer.section(name, work):
        pass
    assert timer.report() is None
