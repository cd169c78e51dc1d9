"""Seeded loops of everyday habits, in every mode, beside plain float32 torch."""

import random

import pytest
import torch
import torch.distributed as dist

import halfstep
import loops
from loops import CLEARING, HABITS, MODES, ON_RANKS, Ours, Plain, assert_close
from ranks import HAS_FSDP2, from_all, on_ranks

# A factor that is followed by another pass goes into 16-bit gradients, as it does in torch.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# With these, a gradient that no rank has may show as zeros.
LEARN_NOTHING = {"ddp", "data", "sums", "deferred"}
RANKED = [mode for mode in ON_RANKS if HAS_FSDP2 or "fsdp2" not in mode]


def iteration(rng, words, seed):
    """Functions of a run, and whether one rank drops a batch."""
    averaged = not {"zero1", "zero2", "data"}.isdisjoint(words)
    drops = averaged and rng.random() < 0.2
    passes = rng.randint(1, 3)
    actions = []
    for index in range(passes):
        # Rank 1 skips a layer, or both do.
        unused = rng.choice([((), ()), ((), ()), ((), (1,)), ((2,), (2,))])
        syncs = index == passes - 1 or rng.random() < 0.7
        if "fsdp2" in words or (unused[0] and not (syncs and LEARN_NOTHING.isdisjoint(words))):
            unused = ((), ())
        arguments = (10 * seed + index, unused, syncs)
        actions.append((dropping if drops and index == 0 else backward)(*arguments))
        # Under DDP's no_sync, p.grad is one rank's own.
        if syncs or averaged:
            actions += rng.sample(HABITS, rng.choice([0, 0, 1, 2]))
    return actions, drops


def backward(*arguments):
    def act(run):
        run.backward(*arguments)

    act.__name__ = f"backward{arguments}"
    return act


def dropping(*arguments):
    def act(run):
        if isinstance(run, Plain):
            return run.backward(*arguments, without=1)
        run.backward(*arguments)
        return run.model.zero_grad() if run.rank == 1 else None

    return act


def run_loops(mode, seeds, folder):
    ranks = 2 if mode in ON_RANKS else 1
    ours, plain = Ours(mode), Plain(ranks)
    tolerance = TOLERANCE[ours.model.layers[0].bias.dtype]
    for seed in seeds:
        rng = random.Random(f"{mode} {seed}")
        actions, drops = iteration(rng, ours.words, seed)
        before = ours.weights()
        try:
            read = [action(ours) or [] for action in actions]
            ours.opt.step()
            refusal = None
        except halfstep.StepError as error:
            refusal = str(error)
        assert ranks == 1 or from_all(refusal is None) == [refusal is None] * 2
        if refusal is not None:
            with loops.naming(*actions):
                assert drops, f"Ranks that act alike were refused: {refusal}"
            assert_close(ours.weights(), before, 0)
        else:
            wanted = [action(plain) or [] for action in actions]
            plain.opt.step()
            with loops.naming(*actions):
                for got, want in zip(read, wanted, strict=True) if not drops else ():
                    assert_close(got, want, tolerance)
                assert_close([moved(ours, before)], [moved(plain, before)], 5 * tolerance)
        clear = loops.clear_optimizer if drops else rng.choice(CLEARING)
        for run in (ours, plain):
            clear(run)
        if rng.random() < 0.1:
            halfstep.save(folder, ours.opt, ours.model)
            ours = Ours(mode)
            halfstep.load(folder, ours.opt, ours.model)
            plain.opt.zero_grad()
        follow(plain, ours)


def moved(run, before):
    return torch.cat([(w - b).flatten() for w, b in zip(run.weights(), before, strict=True)])


def follow(plain, ours):
    """So that one iteration's rounding does not count against the next."""
    pairs = zip(plain.model.parameters(), ours.weights(), strict=True)
    for p, weight in pairs:
        p.data.copy_(weight)


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 100), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("mode", MODES)
def test_random_loops_in_one_process(mode, seeds, tmp_path):
    run_loops(mode, seeds, tmp_path)


@pytest.mark.parametrize("mode", RANKED)
@on_ranks(2)
def test_each_habit_and_random_loops_on_two_ranks(mode, tmp_path):
    loops.check_each_habit(mode, dist.get_world_size())
    run_loops(mode, range(8), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("mode", RANKED)
@on_ranks(2)
def test_many_random_loops_on_two_ranks(mode, tmp_path):
    run_loops(mode, range(8, 330), tmp_path)
