"""The manual's examples run, its commands exist, and its links lead somewhere.

MkDocs checks that every page is in the site's navigation: see scripts/check/docs.sh.
"""

import re

import pytest
import yaml

from checkpoints import program
from manual import FENCED, ROOT, blocks, compile_cpp_examples, run_python_examples

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# Its code blocks are signatures and equations, not examples.
GENERATED = ROOT / "docs" / "reference" / "python.md"


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with(language=None):
    written = (page for page in PAGES if page != GENERATED)
    pages = [page for page in written if blocks(page.read_text(), language)] if language else PAGES
    return pytest.mark.parametrize("page", pages, ids=name_of)


def commands(page):
    """The lines of shell blocks, and all code within sentences."""
    lines = [line for code in blocks(page.read_text(), "sh") for line in code.splitlines()]
    spans = re.findall(r"`([^`]+)`", FENCED.sub("", page.read_text()))
    return [line.partition("#")[0] for line in lines] + spans


@pages_with("python")
def test_python_examples_run(page, tmp_path):
    run_python_examples(name_of(page), page.read_text(), tmp_path)


@pages_with("cpp")
def test_cpp_examples_compile(page):
    compile_cpp_examples(page.read_text())


@pages_with("yaml")
def test_yaml_examples_parse(page):
    for code in blocks(page.read_text(), "yaml"):
        assert isinstance(yaml.safe_load(code), dict | list)


@pages_with("console")
def test_the_program_prints_what_is_shown(page):
    for session in blocks(page.read_text(), "console"):
        command, _, output = session.partition("\n")
        assert program(*command.removeprefix("$ halfstep ").split()).stdout == output


@pages_with()
def test_no_example_escapes_these_tests(page):
    text = page.read_text()
    tested = {"python", "cpp", "console", "sh", "cmake", "yaml"}
    allowed = {"python", "text"} if page == GENERATED else tested
    assert {kind for kind, _ in FENCED.findall(text)} <= allowed
    assert "```" not in FENCED.sub("", text), "A fence is indented or not closed."


def test_the_guides_can_be_read_in_one_sitting():
    guides = list((ROOT / "docs" / "guides").glob("*.md"))
    assert guides
    assert sum(len(page.read_text().split()) for page in guides) < 8000


@pages_with()
def test_commands_exist(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for command in commands(page):
        if make := re.search(r"(?:^|\s)make ([a-z-]+)(?: ONLY=([\w-]+))?", command):
            target, part = make.groups()
            assert target in targets, command
            assert part is None or (ROOT / "scripts" / target / f"{part}.sh").exists(), command
        if own := re.match(r"halfstep ([a-z]+)", command):
            usage = program(own[1], "--help").stdout
            assert all(flag in usage for flag in re.findall(r"--\w+", command)), command
        folders = "benchmarks|examples|include|scripts|src|tests"
        for path in re.findall(rf"(?:^|\s)((?:{folders})/[\w./-]*)", command):
            assert "NAME" in path or (ROOT / path).exists(), command


@pages_with()
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, target
