"""Runs a test on several real processes, joined by gloo on the loopback interface.

The ranks are forked from a server that has imported PyTorch once, so each test gets new processes
and a new world for a fraction of a second. Where there is a GPU, each test runs again with that as
torch's default device, and NCCL in place of gloo.
"""

import functools
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import halfstep
from halfstep.distributed import communicator

TESTS = Path(__file__).parents[2]
COLLECTIVE_SECONDS = 60
TEST_SECONDS = 120

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "halfstep",
    ]
)

# An older torch shards a model on the CPU, but cannot run its forward there.
HAS_FSDP2 = hasattr(torch.cpu.Stream, "record_event")
needs_fsdp2 = pytest.mark.skipif(not HAS_FSDP2, reason="this torch has no FSDP2 on the CPU")

rank, world_size = dist.get_rank, dist.get_world_size
HAS_GPU = torch.cuda.is_available() and halfstep.backends()["cuda"]
SIMULATED = "HALFSTEP_SIMULATOR_FOLDER" in os.environ
assert HAS_GPU or not SIMULATED, "The simulated GPU was not found, so its tests would be skipped."
CPU, GPU = ("cpu",), ("cuda",)  # For the `devices` of `on_ranks`.
DEVICE = "cpu"  # Set for each test by the fixture `rank_device`.
_to_parent = None
# What this rank has started in each of halfstep's own groups, by its ranks and its number.
_calls = {}


def on_ranks(size, devices=CPU + GPU):
    """The test's body runs on each rank. `size` is a number, or a function of its arguments.

    An argument named `backend` picks the world's back end.
    """

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            _run(test, size(**arguments) if callable(size) else size, arguments)

        launch.rank_devices = devices
        return launch

    return decorate


def device_type():
    return DEVICE


def this_device():
    return torch.empty(0, device=DEVICE).device


def die():
    """Ends this rank at once, with no goodbye to the others. That is not a failure."""
    _to_parent.send({})
    os._exit(0)


def from_all(value):
    values = [None] * world_size()
    dist.all_gather_object(values, value)
    here = this_device()
    return tree_map_only(torch.Tensor, lambda t: t.to(here) if t.is_cuda else t, values)


def my_group(*groups):
    """Makes a process group of each list of ranks, and returns this rank's."""
    timeout = timedelta(seconds=COLLECTIVE_SECONDS)
    return dist.new_subgroups_by_enumeration(list(groups), timeout=timeout)[0]


def collectives():
    """How many collectives gloo has run for this rank, in all groups."""
    own = [channel.group for known in communicator._channels.values() for channel in known]
    groups = [*dist.distributed_c10d._world.pg_map, *own]
    return sum(group._get_sequence_number_for_group() for group in groups)


def _record_calls():
    def record(name, describe):
        call = getattr(communicator._Engine, name)

        def recording(engine, *arguments):
            if engine._channel is not None:
                ranks = tuple(dist.get_process_group_ranks(engine._parent))
                key = ranks, engine._channel.name
                _calls.setdefault(key, []).append((name, *describe(*arguments)))
            return call(engine, *arguments)

        setattr(communicator._Engine, name, recording)

    def sizes(*lists):
        return [[piece.nbytes for piece in pieces] for pieces in lists]

    record("all_gather", lambda slots: (slots.nbytes, None))
    record("start_all_gather", lambda slots: (slots.nbytes, None))
    record("start_reduce_scatter", lambda sent, _: (sent.nbytes, None))
    record("all_to_all", lambda _, sent, __, received: (sent, received))
    record("start_exchange", sizes)


def _disorder(calls):
    """NCCL pairs calls by their order alone, where gloo would let some pass each other."""
    for key in {key for own in calls.values() for key in own}:
        # A rank that died, or left off, has fewer.
        lists = [calls.get(rank, {}).get(key, []) for rank in key[0]]
        for number, made in enumerate(zip(*lists, strict=False)):
            names, sent, received = zip(*made, strict=True)
            fits = len(set(names)) == 1 and (
                len(set(sent)) == 1
                if received[0] is None
                else [*zip(*sent, strict=True)] == [*map(tuple, received)]
            )
            if not fits:
                return [f"Ranks {key[0]} differ in call {number} of their own group: {made}"]
    return []


def _run(test, size, arguments):
    with tempfile.TemporaryDirectory() as folder:
        processes, waiting = [], {}
        try:
            for index in range(size):
                ours, theirs = CONTEXT.Pipe()
                job = (
                    test.__module__,
                    test.__name__,
                    arguments,
                    DEVICE,
                    index,
                    size,
                    folder,
                    theirs,
                )
                process = CONTEXT.Process(target=_be_rank, args=job, daemon=True)
                process.start()
                theirs.close()
                processes.append((process, ours))
                waiting[ours] = index
            failures = _collect(waiting)
        finally:
            for process, _ in processes:
                process.kill()
            for process, pipe in processes:
                process.join()
                pipe.close()
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def _collect(waiting):
    failures, calls = [], {}
    deadline = time.monotonic() + TEST_SECONDS
    while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
        for pipe in ready:
            index = waiting.pop(pipe)
            try:
                result = pipe.recv()
            except EOFError:
                result = "The process crashed."
            if isinstance(result, dict):
                calls[index] = result
            else:
                failures.append(f"Rank {index}: {result}")
                deadline = min(deadline, time.monotonic() + 1)  # The others may wait for it.
    failures += [f"Rank {index} did not finish." for index in waiting.values()]
    return failures or _disorder(calls)


def _use_gpu(index, size):
    cards = torch.cuda.device_count()
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", HALFSTEP_SELF_TEST="0")
    if cards < size:  # NCCL lets ranks share a card only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{index}"
    torch.cuda.set_device(index % cards)
    torch.set_default_device("cuda")

    def drawn_on_cpu(draw):
        def call(*arguments, **keywords):
            device = keywords.pop("device", None) or torch.get_default_device()
            return draw(*arguments, **keywords, device="cpu").to(device)

        return call

    for name in ("rand", "randn", "randint", "randperm"):
        setattr(torch, name, drawn_on_cpu(getattr(torch, name)))


def _be_rank(module, name, arguments, device, index, size, folder, pipe):
    global DEVICE, _to_parent
    DEVICE, _to_parent = device, pipe
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        test = getattr(importlib.import_module(module), name).__wrapped__
        if device == "cuda":
            _use_gpu(index, size)
        dist.init_process_group(
            arguments.get("backend", "nccl" if device == "cuda" else "gloo"),
            store=dist.FileStore(f"{folder}/store", size),
            rank=index,
            world_size=size,
            timeout=timedelta(seconds=COLLECTIVE_SECONDS),
        )
        _record_calls()
        test(**arguments)
        pipe.send(_calls)
    except BaseException as error:  # pytest's own failures are not Exceptions.
        pipe.send(_describe(error))
    # A rank that left now would break the last collective of a slower one.
    pipe.poll(TEST_SECONDS)
    os._exit(0)


def _describe(error):
    """The traceback, with the variables of the test's last frame: asserts here are plain."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [f for f in frames if Path(f.f_code.co_filename).is_relative_to(TESTS)]
    values = [f"    {name} = {value!r:.300}\n" for name, value in ours[-1].f_locals.items()]
    return "".join(traceback.format_exception(error) + values)
