"""Checkpoints at fsspec URLs, on a store in memory that counts requests and can fail them."""

import itertools
import subprocess
import sys
import threading
from typing import ClassVar

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import halfstep
from checkpoints import Run, Small
from helpers import BF16

URL = "flaky://bucket/run[1]"


class Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        whole = {self.path: b"".join(self.parts)} if final else {}
        self.fs.request(self.path, lambda: Flaky.files.update(whole))


class Flaky(AbstractFileSystem):
    """An object store: a file appears when it is closed, and there is no rename."""

    protocol = "flaky"
    files: ClassVar = {}
    requests: ClassVar = []
    bytes_read = 0
    fault = None  # The request's number, how it fails, and with what.

    def request(self, path, work):
        number, how, error = Flaky.fault or (-1, "", None)
        fails = number == len(Flaky.requests) or (how == "dies" and number < len(Flaky.requests))
        Flaky.requests.append(path)
        result = work() if not fails or how == "lies" else None
        if fails:
            raise error
        return result

    def _get(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def info(self, path, **_):
        return self.request(
            path, lambda: {"name": path, "type": "file", "size": len(self._get(path))}
        )

    def ls(self, path, **_):
        below = {
            n[len(path) + 1 :]: d for n, d in self.files.copy().items() if n.startswith(path + "/")
        }
        sizes = {name.split("/")[0]: len(data) for name, data in below.items()}
        return self.request(
            path, lambda: [{"name": f"{path}/{n}", "size": s} for n, s in sizes.items()]
        )

    def cat_file(self, path, start=None, end=None, **_):
        Flaky.bytes_read += end - start
        return self.request(path, lambda: self._get(path)[start:end])

    def cp_file(self, source, target, **_):
        self.request(target, lambda: self.files.update({target: self._get(source)}))

    def rm_file(self, path):
        self.request(path, lambda: self.files.pop(path, None))

    def _open(self, path, mode, **_):
        return Upload(self, path, mode, block_size=4096)


def arm(*fault):
    Flaky.fault, Flaky.bytes_read = fault, 0
    Flaky.requests.clear()


@pytest.fixture(autouse=True)
def store():
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky.files.clear()
    arm()


def loaded(url=URL):
    arm()
    run = Run(Small(seed=9))
    return run.load(url), run.state()


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("how", ["refuses", "lies", "dies"])
def test_a_save_loses_nothing_whichever_request_fails_and_names_the_file(how, wait):
    runs = [Run().train(range(steps)) for steps in (1, 2)]
    states = [run.state() for run in runs]
    for number in itertools.count():
        for _ in range(2):
            runs[0].save(URL, extra=0)
        assert len(Flaky.files) == 2  # What the last attempt left is gone.
        arm(number, how, OSError("no luck"))
        try:
            handle = runs[1].save(URL, extra=1, wait=wait)
            assert wait or handle.wait() is None
            error = ""
        except halfstep.CheckpointError as raised:
            error = str(raised)
        requests = [*Flaky.requests]
        which, state = loaded()
        assert state == states[which]
        if error:
            named = requests[number].replace("bucket", "flaky://bucket")
            assert "no luck" in error
            assert f"'{named}'" in error or "rename a draft" in error
        else:
            assert which == 1
        if number >= len(requests):
            break
    assert number > 10


def test_a_load_changes_nothing_whichever_request_fails_and_names_the_file():
    run, target = Run(moments="8bit").train([0]), Run(Small(seed=1), moments="8bit").train([1])
    run.save(URL, extra=torch.ones(3))
    before = target.state()
    arm()
    run.load(URL)
    for number, path in enumerate([*Flaky.requests]):
        arm(number, "refuses", OSError("no luck"))
        with pytest.raises(halfstep.CheckpointError, match="no luck") as raised:
            target.load(URL)
        assert path in str(raised.value)
        assert target.state() == before
    arm()
    target.load(URL)
    assert target.state() == run.state()


def test_a_load_reads_only_what_it_needs_and_that_once():
    p = torch.nn.Parameter(torch.ones(3_000_000, dtype=BF16))
    p.grad, opt = torch.ones_like(p), halfstep.AdamW([p])
    opt.step()
    halfstep.save("memory://large", opt)
    memory = MemoryFileSystem()
    Flaky.files.update({name[1:]: memory.cat_file(name) for name in memory.find("/large")})
    memory.rm("/large", recursive=True)
    for moments, bytes_each in ((True, 12), (False, 4)):
        arm()
        halfstep.load("flaky://large", opt, moments=moments)
        assert 0 < Flaky.bytes_read - bytes_each * len(p) < 10_000


def test_a_damaged_file_is_named():
    Run().train([0]).save(URL)
    name = next(name for name in Flaky.files if name.endswith(".safetensors"))
    data = Flaky.files[name]
    for spoilt in (data[:-900] + bytes([data[-900] ^ 1]) + data[-899:], data[:-1]):
        Flaky.files[name] = spoilt
        with pytest.raises(halfstep.CheckpointError, match=name.rpartition("/")[2]):
            loaded()


def test_of_two_saves_at_once_the_later_stops_the_earlier(monkeypatch):
    reached, go_on, plain = threading.Event(), threading.Event(), Flaky._open

    def held_up(self, path, mode, **_):
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            go_on.wait(60)
        return plain(self, path, mode)

    monkeypatch.setattr(Flaky, "_open", held_up)
    earlier = Run().save(URL, extra="earlier", wait=False)
    halfstep.checkpoint.save_load._unfinished.clear()  # As if another process had begun it.
    reached.wait(60)
    Run().save(URL, extra="later")
    go_on.set()
    with pytest.raises(halfstep.CheckpointError, match="Another save"):
        earlier.wait()
    assert (loaded()[0], len(Flaky.files)) == ("later", 2)


def test_a_copy_of_the_manifest_that_lands_after_another_save_still_has_its_files(monkeypatch):
    def late_copy(self, source, target, **_):
        monkeypatch.undo()
        text = self.files[source]
        Run().save(URL, extra="later")
        self.files[target] = text

    Run().save(URL, extra="old")
    monkeypatch.setattr(Flaky, "cp_file", late_copy)
    Run().save(URL, extra="earlier")
    assert loaded()[0] == "earlier"


@pytest.mark.parametrize("url", ["dir://run::flaky://bucket/d", "flaky://bucket/run?x=1"])
def test_a_series_at_a_chained_url_or_one_with_a_query_resumes(url):
    run, series = Run(), halfstep.Checkpoints(url)
    series.save(1, run.opt, run.model, "found")
    assert series.load(run.opt, run.model) == run.load(series.latest()) == "found"


def test_ctrl_c_during_a_request_is_raised_and_leaves_the_old_checkpoint():
    Run().save(URL, extra="old")
    arm(6, "refuses", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        Run().save(URL, extra="new")
    assert loaded()[0] == "old"


def test_a_series_keeps_the_latest_and_only_removes_its_own_files():
    run, series = Run(), halfstep.Checkpoints(URL + "/", keep=2)
    assert (series.latest(), series.load(run.opt, run.model)) == (None, None)
    Flaky.files["bucket/run[1]/step-1/notes.txt"] = b"mine"
    for step in range(1, 5):
        handle = series.save(step, run.train([step]).opt, run.model, step, wait=step < 4)
    handle.wait()
    assert series.latest() == URL + "/step-4"
    assert loaded(series.latest()) == (4, run.state())
    assert sorted(name.split("/")[2][5:] for name in Flaky.files) == [*"13344"]


def test_a_url_that_cannot_be_used_is_explained_without_its_password(tmp_path, monkeypatch):
    arm(0, "refuses", OSError("no bucket me:se/cret@bucket?token=secret"))
    for scheme in ("flaky", "nonsense", "simplecache::flaky"):
        with pytest.raises(halfstep.Error, match=f"{scheme}://me@bucket/none") as raised:
            Run().load(f"{scheme}://me:se/cret@bucket/none?token=secret")
        assert "cret" not in str(raised.value)
    assert "has a cache" in str(raised.value)
    with pytest.raises(halfstep.ArgumentError, match="Protocol not known"):
        Run().save("nonsense://bucket/run")
    with pytest.raises(halfstep.ArgumentError, match="are for a URL"):
        Run().save(tmp_path, storage_options={"anon": True})
    Run().save(f"file://{tmp_path}", extra=1)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(halfstep.UnavailableError, match="needs fsspec"):
        Run().save(URL)
    assert Run().load(tmp_path) == 1


def test_a_background_save_at_exit_still_has_its_clients_thread_pool(tmp_path):
    script = f"""
import time, fsspec, halfstep
from concurrent.futures import ThreadPoolExecutor
from fsspec.implementations.local import LocalFileSystem
class Pooled(LocalFileSystem):
    protocol = "pooled"
    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("pooled://")
    def _open(self, path, mode, **_):
        pool.submit(time.sleep, 0.2).result()
        pool.submit(int).result()
        return open(path, mode)
pool = ThreadPoolExecutor()
fsspec.register_implementation("pooled", Pooled)
halfstep.save("pooled://{tmp_path}/run", None, extra="late", wait=False)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert halfstep.load(tmp_path / "run", None) == "late"
