"""`halfstep report`: its summary and its page, against what Python reads from the same log."""

import json
import math
import random
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import halfstep
from checkpoints import program

HOSTILE = [
    "<script>alert(1)</script>",
    "</title></text></svg><img src=x onerror=alert(1)>",
    "' onload='alert(1)",
    '"><style>*{display:none}</style><!--',
    "&lt;b&gt; &amp; ]]>",
    "重み 🙂 {0} %s \\n",
]


def start(step=0, **more):
    line = {"type": "start", "step": step, "format": "halfstep-log", "format_version": 1}
    return line | {"rule": "adamw", "ranks": 1} | more


def step(number, norm=1.0, **more):
    return {"type": "step", "step": number, "skipped": False, "grad_norm": norm} | more


def spike(number, name="w", norm=9.0):
    grown = [{"name": name, "norm": norm, "usual": 1}]
    return step(number, norm, skipped=True, reason="spike", spike_limit=2, grown=grown)


def overflow(number, name="w"):
    found = [{"name": name, "rank": 0, "nans": 1, "infs": 0, "too_large": 0}]
    return step(number, "NaN", skipped=True, reason="non_finite", non_finite=found)


def values(number, **named):
    return {"type": "values", "step": number} | named


def tensors(number, names, norms):
    statistics = ("grad_norm", "weight_norm", "update_ratio", "zero_share")
    return {"type": "tensors", "step": number, "names": names} | dict.fromkeys(statistics, norms)


def mismatch(number, name="w"):
    found = [{"name": name, "tensor": name, "ranks": [1]}]
    return {"type": "replicas", "step": number, "mismatches": found}


def stragglers(number, compute, name="forward"):
    rank = compute.index(max(compute))
    spread = {"min": 1, "min_rank": 0, "median": 1, "median_rank": 0, "max": 3, "max_rank": rank}
    return {
        "type": "stragglers",
        "step": number,
        "sections": [{"name": name, "waits": False} | spread],
        "compute": compute,
        "waiting": [max(compute) - seconds for seconds in compute],
        "slow": [{"rank": rank, "section": name, "ratio": 3, "reports": 3}],
    }


def encoded(*lines):
    def as_bytes(line):
        return line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode()

    return b"".join(as_bytes(line) + b"\n" for line in lines)


class Page(HTMLParser):
    """Its tags, its attributes and its texts. Each tag must be closed in its turn."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts, self.open = set(), set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.close()
        assert self.open == []

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)
        if tag not in ("meta", "input"):
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, text):
        self.texts.append(text)

    def says(self, text):
        return any(text in found for found in self.texts)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.jsonl"


def report(log, content=None):
    if content is not None:
        log.write_bytes(content)
    return json.loads(program("report", log, "--json").stdout)


def page_of(log):
    return Page(log.with_suffix(".html"))


def lines_of(log, kind):
    lines = map(json.loads, log.read_bytes().splitlines())
    return [line for line in lines if line["type"] == kind]


def steps_of(events):
    return [event["step"] for event in events["events"]]


def train(model, opt, steps, factors=None):
    for number in steps:
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, 1 + number % 3 / 100)
        model[1].weight.grad *= (factors or {}).get(number, 1)
        opt.step()
        opt.log(loss=100 / number, rate=number)


def small_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def test_a_real_run_is_summarised_and_drawn(log):
    model = small_model()
    opt = halfstep.AdamW(
        model,
        max_grad_norm=1.0,
        skip_spikes=True,
        log_path=log,
        log_tensors_every=10,
        check_replicas_every=25,
    )
    timer = halfstep.Stragglers(opt, every=50)
    for number in range(1, 101):
        with timer.section("all of it", work=1):
            train(model, opt, [number], {30: math.nan, 80: 100})
        timer.step()

    found = report(log)
    assert [found[key] for key in ("steps", "first_step", "last_step")] == [100, 1, 100]
    assert (found["skipped"], found["replica_checks"], found["mismatch"]["count"]) == (2, 4, 0)
    assert (steps_of(found["non_finite"]), steps_of(found["spike"])) == ([30], [80])
    for kind in ("non_finite", "spike"):
        assert found[kind]["names"][0]["name"] == "1.weight"
    assert found["loss"] == {"first": 100, "last": 1, "min": 1, "max": 100, "non_finite": 0}
    assert found["values"]["rate"]["last"] == 100
    assert found["grad_norm"]["max"] == pytest.approx(1.02 * math.sqrt(22 + 8 * 100**2))
    timings = [line["timings"] for line in lines_of(log, "step")]
    means = {phase: sum(t[phase] for t in timings) / 100 for phase in timings[0]}
    assert found["phases"] == pytest.approx(means)

    page = page_of(log)
    titles = {"Loss", "Gradient norm", "Clip coefficient", "Layers", "Time per phase", "Ranks"}
    assert titles | {"all of it", "spike: step 80", "non-finite: step 30"} <= set(page.texts)
    assert {name for name, _ in model.named_parameters()} <= set(page.texts)
    text = program("report", log).stdout
    for part in ("100 steps, 2 skipped", "1 spike skipped: step 80", "Replicas agree in 4 checks"):
        assert part in text


@pytest.mark.parametrize("same_optimizer", [False, True])
def test_a_real_resume_supersedes_the_steps_after_its_checkpoint(log, same_optimizer):
    model = small_model()
    opt = halfstep.AdamW(model, log_path=log)
    train(model, opt, range(1, 6))
    halfstep.save(log.parent / "saved", opt, model)
    train(model, opt, range(6, 10), {7: math.inf})
    if not same_optimizer:
        log.write_bytes(log.read_bytes()[:-9])  # As after a kill.
        opt = halfstep.AdamW(model, log_path=log)
    halfstep.load(log.parent / "saved", opt, model)
    train(model, opt, range(6, 8))
    found = report(log)
    assert [found[key] for key in ("steps", "last_step", "superseded", "skipped")] == [7, 7, 4, 0]
    assert (steps_of(found["resume"]), found["loss"]["min"]) == ([5], 100 / 7)


def test_a_real_run_that_stays_non_finite_shows_its_error(log):
    model = small_model()
    opt = halfstep.AdamW(model, log_path=log)
    with pytest.raises(halfstep.Error) as raised:
        train(model, opt, range(1, 1000), dict.fromkeys(range(3, 1000), math.nan))
    assert report(log)["error"]["count"] == 1
    assert page_of(log).says(str(raised.value).splitlines()[0])


@pytest.mark.parametrize("seed", range(10))
def test_resumes_keep_what_a_list_cut_at_each_start_keeps(log, seed):
    rng = random.Random(seed)
    lines, kept, last = [], [], 0
    for _ in range(8):
        first = rng.randint(0, last)
        last = first + rng.randint(0, 12)
        new = [rng.choice([step, spike])(n, norm=rng.random()) for n in range(first + 1, last + 1)]
        kept = kept[:first] + new
        lines += [start(first), *new]
    found = report(log, encoded(*lines))
    assert (found["steps"], found["superseded"]) == (len(kept), len(lines) - 8 - len(kept))
    assert steps_of(found["spike"]) == [line["step"] for line in kept if line["skipped"]]
    assert found["grad_norm"]["max"] == max(line["grad_norm"] for line in kept)


def everywhere(name):
    """A log with the name in each place that takes a text."""
    return encoded(
        start(rule=name, version=name),
        step(1, timings={name: 1}, group_norms={name: 1}),
        values(1, **{name: 1}),
        tensors(1, [name], [1]),
        spike(2, name),
        overflow(3, name),
        step(4, skipped=True, reason=name),
        mismatch(4, name),
        stragglers(4, [1, 3], name),
        {"type": "warning", "step": 4, "text": name},
        {"type": "error", "step": 4, "text": name},
    )


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(log, name):
    report(log, everywhere("plain"))
    plain = page_of(log)
    log = log.with_name(name.replace("/", "") + ".jsonl")
    assert report(log, everywhere(name))["spike"]["names"][0]["name"] == name
    page = page_of(log)
    assert (page.tags, len(page.texts)) == (plain.tags, len(plain.texts))
    assert dict(page.attributes).keys() == dict(plain.attributes).keys()
    assert {name, f"Norm of group {name}", f" {log.name}"} <= set(page.texts)
    assert page.says(f"Largest: {name}, 1 at step 1")


def test_names_from_a_real_model_stay_text(log):
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(2)) for name in HOSTILE})
    opt = halfstep.AdamW(model, log_path=log, log_tensors_every=1)
    opt.backward(sum(model.values()).sum())
    opt.step()
    report(log)
    page = page_of(log)
    assert all(page.says(f"Largest: {name},") for name in HOSTILE)
    assert not page.tags & {"script", "img"}


def test_control_characters_and_bad_bytes_are_spelt_out(log):
    log.write_bytes(everywhere("a\x1b[2J\0\x9bBAD").replace(b"BAD", b"\xff"))
    shown = "a\\x1b[2J\\x00\\x9b\ufffd"
    text = program("report", log, encoding="utf-8").stdout
    assert shown in text
    assert not set(text) & set("\x1b\0\x9b")
    assert shown in page_of(log).texts


def test_the_page_loads_nothing_and_runs_nothing(log):
    report(log, everywhere("w"))
    page = page_of(log)
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert not dict(page.attributes).keys() & {"src", "href"}
    assert not any(map(page.says, ["url(", "@import"]))


@pytest.mark.parametrize("ranks", [4, 512])
def test_the_slow_rank_is_shown(log, ranks):
    compute = [1] * (ranks - 2) + [3, 1]
    found = report(log, encoded(start(), step(1), stragglers(1, compute), mismatch(1)))
    assert found["ranks"] == ranks  # Though the start line counts one, as under DDP.
    assert (found["slow"]["names"][0]["ranks"], found["mismatch"]["count"]) == ([ranks - 2], 1)
    texts = page_of(log).texts
    assert texts[texts.index("slow") - 1] == f"rank {ranks - 2} "


@pytest.mark.parametrize(
    "numbers",
    [[0], [5, 5], [-1, 1], [1e308, -1e308], [5e-324, 1e308], [5e-324], ["NaN", "-Infinity"]],
    ids=str,
)
def test_any_numbers_have_a_place_on_the_page(log, numbers):
    lines = [start()]
    for n, x in enumerate(numbers, 1):
        lines += [step(n, x, clip_coef=x, loss_scale=x, timings={"update": x})]
        lines += [values(n, loss=x), tensors(n, ["w"], [x])]
    assert report(log, encoded(*lines))["loss"]["last"] == numbers[-1]
    places = " ".join(value or "" for name, value in page_of(log).attributes if name != "content")
    assert "NaN" not in places
    assert "inf" not in places


SOUND = [start(), step(1), values(1, loss=2.5), spike(2, "é"), values(2, loss=1.5)]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \t\r\n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b'"skipped"', b'"later": [{}], "skipped"'),
    ],
    ids=["bom", "crlf", "blank lines", "no last line feed", "unknown key"],
)
def test_harmless_changes_give_the_same_page(log, change):
    expected = report(log, encoded(*SOUND)), log.with_suffix(".html").read_bytes()
    assert (report(log, change(encoded(*SOUND))), log.with_suffix(".html").read_bytes()) == expected


def test_lines_of_an_unknown_type_are_left_out_and_counted(log):
    found = report(log, encoded(*SOUND, {"type": "later"}, step(3, type="Step"), step(4)))
    assert (found["steps"], found["unknown_lines"]) == (3, 2)
    note = "Left out 2 lines of an unknown type, from line 6."
    assert note in program("report", log).stdout
    assert page_of(log).says(note)


def test_a_line_with_very_many_values_is_read_in_its_order(log):
    names = [f"v{i}" for i in range(300_000, 0, -1)]
    log.write_bytes(encoded(start(), step(1), values(1, **dict.fromkeys(names, 1))))
    found = json.loads(program("report", log, "--json", timeout=30).stdout)
    assert list(found["values"]) == names[:12]


def test_the_last_line_may_be_cut_at_any_byte(log):
    last = r'{"type":"step","a":[true,null,-1.5e-7],"b":"é🙂\n\ud83d\ude42"}'.encode()
    for size in range(1, len(last)):
        found = report(log, encoded(*SOUND) + last[:size])
        assert (found["steps"], found["cut_line"]) == (2, 6)
    assert "Line 6 is cut short" in program("report", log).stdout
    assert page_of(log).says("Line 6 is cut short")


@pytest.mark.parametrize("content", [b"", b"\n", encoded(start()), encoded(start())[:30]])
def test_a_log_with_no_steps_says_so(log, content):
    assert report(log, content)["steps"] == 0
    assert "The log has no steps yet." in page_of(log).texts


DAMAGES = [
    (b'{"type": "step", "st', "cut short"),
    (b"Traceback (most recent call last):", "not valid JSON at column 1"),
    (b'{"type": "step"}{"type": "step"}', "not valid JSON at column 17"),
    (b'{"type": "values", "step": 1, "loss": 1e999}', "not valid JSON"),
    (b"\0\0\0\0", "zero byte"),
    (b"[" * 1000, "nests more than"),
    ([1], "expected an object"),
    ({"step": 1}, "'type' is missing"),
    ({"type": "step", "step": 1, "skipped": False}, "'grad_norm' is missing"),
    (step(-1), "a whole number"),
    (step(1.5), "a whole number"),
    (step(1, "big"), "a number in 'grad_norm'"),
    (step(1, skipped=0), "true or false in 'skipped'"),
    (values(1, loss=[1]), "a number in 'loss'"),
    (tensors(1, ["a", "b"], [1]), "one item for each name"),
    (tensors(1, [7], [1]), "a text in 'names'"),
    (stragglers(1, [1, 2]) | {"waiting": [1]}, "one item for each rank"),
    (start(format_version=2), "Upgrade halfstep"),
    (start(format="other"), "not 'halfstep-log'"),
]


@pytest.mark.parametrize(("line", "message"), DAMAGES, ids=[message for _, message in DAMAGES])
def test_other_damage_is_named_with_its_line(log, line, message):
    # The blank line counts, and a line is checked even if it is superseded.
    log.write_bytes(encoded(start(), b"", step(1), line, start(), step(1)))
    log.with_suffix(".html").write_text("the old page")
    done = program("report", log, code=1)
    assert f"'{log}', line 4: " in done.stderr
    assert message in done.stderr
    assert (done.stdout, log.with_suffix(".html").read_text()) == ("", "the old page")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"step,loss\n1,2\n", "this is not a halfstep log"),
        (encoded(step(1)), "this is not a halfstep log"),
        (encoded(*SOUND).decode().encode("utf-16"), "it is in UTF-16"),
        (b"x" * (17 << 20), "it is longer than 16 MiB"),
    ],
    ids=["csv", "no start", "utf-16", "endless"],
)
def test_another_kind_of_file_is_refused(log, content, message):
    log.write_bytes(content)
    assert f"line 1: {message}" in program("report", log, code=1).stderr


def test_a_long_run_gives_a_bounded_page_that_keeps_one_steps_extremes(log):
    rng = random.Random(0)
    names = [f"blocks.{i}.mlp.weight" for i in range(80)]
    lines = [start()]
    for n in range(1, 30001):
        x = 1 + rng.random()
        lines.append(step(n, x) if n % 5 else rng.choice([spike, overflow])(n, f"w{n}"))
        if n % 20 == 0:
            lines[-1] |= {"loss_scale": x, "group_norms": dict.fromkeys("abcdefgh", x)}
            lines.append(values(n, loss=x, **{f"v{i}": x for i in range(20)}))
        if n % 100 == 0:
            lines += [tensors(n, names, [x] * 80), mismatch(n), stragglers(n, [1] * 63 + [3])]
        if n == 12345:
            lines += [values(n, loss=777), tensors(n, names, [1] * 79 + [888])]
    found = report(log, encoded(*lines))
    assert (found["steps"], found["skipped"], found["loss"]["max"]) == (30000, 6000, 777)
    assert found["bytes"] == log.with_suffix(".html").stat().st_size < 3e6
    html = log.with_suffix(".html").read_text(encoding="utf-8")
    assert " to 777)" in html
    assert "Largest: blocks.79.mlp.weight, 888 at step 12,345" in html

    # The file is read in blocks, and its lines are counted across them.
    log.write_bytes(log.read_bytes() + b"?\n")
    assert f"line {len(lines) + 1}: " in program("report", log, code=1).stderr


def test_the_page_goes_where_it_is_told(log):
    log.write_bytes(encoded(*SOUND))
    (log.parent / "folder").mkdir()
    for given, page in [("a.html", "a.html"), ("folder", "folder/run.html")]:
        assert f"Wrote {page}," in program("report", log, given, cwd=log.parent).stdout
    files = {str(path.relative_to(log.parent)) for path in log.parent.rglob("*.*")}
    assert files == {"run.jsonl", "a.html", "folder/run.html"}


def test_no_log_is_overwritten(log):
    other = log.with_name("other.jsonl")
    for page in (log, other):
        page.write_bytes(encoded(*SOUND))
        assert "would overwrite" in program("report", log, page, code=1).stderr
        assert page.read_bytes() == encoded(*SOUND)


def test_a_missing_log_or_a_folder_is_named(log):
    for path in (log, log.parent):
        assert str(path) in program("report", path, code=1).stderr
    assert not list(log.parent.iterdir())


def test_the_summary_says_when_the_log_names_only_some_of_the_tensors(tmp_path):
    model = nn.ParameterList(torch.ones(2) for _ in range(28))
    opt = halfstep.AdamW(model, log_path=tmp_path / "run.jsonl")
    opt.backward(sum(p.sum() for p in model) * math.nan)
    opt.step()
    opt.flush_log()
    assert "Up to 28 tensors were at fault" in program("report", tmp_path / "run.jsonl").stdout
