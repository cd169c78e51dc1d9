"""Checkpoints on moto's S3 server, which the test starts on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import s3fs
import torch
import torch.distributed as dist

import halfstep
from checkpoints import Run, Small
from ranks import CPU, die, on_ranks, rank

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

URL = "s3://runs/first"


@pytest.fixture(scope="module")
def s3():
    """fsspec's options for the server, which has an empty bucket."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    # With all of these given, botocore asks no other host.
    options["client_kwargs"] = {"region_name": "us-east-1"}
    options["config_kwargs"] = {"proxies": {}}
    options["default_block_size"] = 5 * 2**20
    try:
        for _ in range(600):
            with socket.socket() as caller:
                if caller.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="runs")
        yield options
    finally:
        server.kill()
        server.wait()


def large_run(seed=0, **options):
    """Each of two ranks has more than one part of an upload to write."""
    return Run(Small(seed=seed, channels=25_000), **options)


def apart(folder):
    """Gives this rank a working folder and a temporary one that no other has."""
    (own := folder / str(os.getpid())).mkdir()
    os.chdir(own)
    os.environ["TMPDIR"] = str(own)
    return own


@on_ranks(2, CPU)
def save_and_be_killed(s3, folder):
    apart(folder)
    run = large_run(zero=2).train(range(2))
    run.save(URL, extra={"step": 2, "own": halfstep.PerRank(rank())}, storage_options=s3)
    send_part = s3fs.core.S3File._upload_chunk

    def send_one_part(upload, final=False):
        sent = send_part(upload, final)
        if upload.path.endswith(".safetensors"):
            dist.barrier()
            os._exit = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            die()
        return sent

    s3fs.core.S3File._upload_chunk = send_one_part
    run.train([2]).save(URL, extra={"step": 3}, storage_options=s3)
    pytest.fail("The save was not cut short.")


@on_ranks(3, CPU)
def resume(s3, folder):
    own = apart(folder)
    run = large_run(seed=1, zero=1)
    assert run.load(URL, per_rank="all", storage_options=s3) == {"step": 2, "own": [0, 1]}
    assert not [*own.iterdir()]
    run.train([2, 3]).save(URL, wait=False, storage_options=s3).wait()
    state = run.opt.consolidated_state_dict()["state"]
    if rank() == 0:
        torch.save([run.model.state_dict(), state], folder / "resumed.pt")


def test_two_ranks_are_killed_in_a_save_and_three_resume_bit_for_bit(s3, tmp_path):
    files = s3fs.S3FileSystem(**s3, use_listings_cache=False)
    save_and_be_killed(s3=s3, folder=tmp_path)
    assert len(files.list_multipart_uploads("runs")) == 2
    resume(s3=s3, folder=tmp_path)
    assert len(files.ls(URL)) == 4

    unbroken, alone = large_run().train(range(4)), large_run(seed=2)
    alone.load(URL, storage_options=s3)
    expected = [unbroken.model.state_dict(), unbroken.opt.state_dict()["state"]]
    for found in (
        torch.load(tmp_path / "resumed.pt"),
        [alone.model.state_dict(), alone.opt.state_dict()["state"]],
    ):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_series_and_a_misspelt_bucket(s3):
    run, series = Run(), halfstep.Checkpoints("s3://runs/series", keep=1, storage_options=s3)
    for step in (1, 2):
        series.save(step, run.train([step]).opt, run.model, step)
    assert series.load(run.opt, run.model) == 2
    files = s3fs.S3FileSystem(**s3, use_listings_cache=False)
    assert files.ls("runs/series") == ["runs/series/step-2"]
    with pytest.raises(halfstep.CheckpointError, match=r"s3://rnus/run.*bucket does not exist"):
        run.save("s3://rnus/run", storage_options=s3)
    assert files.ls("") == ["runs"]
