"""What the tests of ZeRO share: a run on the ranks beside the same run in one process."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

import halfstep
from halfstep import Zero
from halfstep.distributed import communicator
from helpers import BF16, differences, make_param, noise, same_bits
from ranks import device_type

STAGES = (1, 2)
BLOCK = 4096
# A scalar, nothing, under a block, whole blocks, and more than a bucket with a tail.
SHAPES = ((), (0,), (7,), (2, BLOCK), (131, 167), (33, 5))
BUCKET = 8192


class Weights(nn.Module):
    """Backward leaves it the gradients that the test asks for, in the order asked for."""

    def __init__(self, dtype=BF16, shapes=SHAPES, seed=0):
        super().__init__()
        self.w = nn.ParameterList(
            make_param(shape, dtype, device_type(), 100 * seed + i)
            for i, shape in enumerate(shapes)
        )

    def gradients(self, seed, only=None):
        indices = range(len(self.w)) if only is None else only
        return {i: noise(self.w[i].shape, 1000 * seed + i).to(self.w[i]) for i in indices}

    def forward(self, gradients):
        """Autograd finishes the last of them first."""
        terms = [(self.w[i].double() * gradient).sum() for i, gradient in gradients.items()]
        return sum(terms)


def sharded(params, stage, *, zero=None, **options):
    options = {"lr": 1e-2, "max_grad_norm": 1.0, **options}
    zero = Zero(stage, **{"bucket_bytes": BUCKET, **(zero or {})})
    return halfstep.AdamW(params, zero=zero, **options)


def alone(params, **options):
    return halfstep.AdamW(
        params, **{"lr": 1e-2, "max_grad_norm": 1.0, "parallel": False, **options}
    )


def whole_run(model, opt):
    """Collective. A copy of every weight and of all its state."""
    state = opt.consolidated_state_dict()["state"]
    run = {(i, key): value for i, entry in state.items() for key, value in entry.items()}
    run |= {(-1, name): weight for name, weight in model.state_dict().items()}
    return {key: value.clone() for key, value in run.items()}


class Pair:
    """`model` and `opt` are under ZeRO. `twin` and `single` are in this process alone."""

    def __init__(self, stage, model=None, *, zero=None, **options):
        self.model = Weights() if model is None else model
        self.twin = copy.deepcopy(self.model)
        self.opt = sharded(self.model, stage, zero=zero, **options)
        self.single = alone(self.twin, **copy.deepcopy(options))

    def backward(self, seed, only=None):
        """With the same gradients on every rank."""
        for model, opt in ((self.model, self.opt), (self.twin, self.single)):
            opt.backward(model(model.gradients(seed, only)))

    def step(self):
        for opt in (self.opt, self.single):
            opt.step()
            opt.zero_grad()
        ours, theirs = self.opt.report, self.single.report
        assert not ours.skipped
        assert (ours.grad_norm, ours.clip_coef) == (theirs.grad_norm, theirs.clip_coef)

    def train(self, seeds, only=None):
        for seed in seeds:
            self.backward(seed, only)
            self.step()

    def assert_same(self):
        ours, theirs = whole_run(self.model, self.opt), whole_run(self.twin, self.single)
        assert differences(ours, theirs) == []
        for p, twin in zip(self.model.parameters(), self.twin.parameters(), strict=True):
            assert same_bits(self.opt.master(p), self.single.master(twin))


class Wire:
    """Watches ZeRO's messages. With `late`, nothing arrives until it is waited for."""

    def __init__(self, late=False):
        self.sent_bytes = 0
        self.in_flight = 0
        start = communicator._Engine.start_exchange

        def start_exchange(engine, sent, received):
            self.sent_bytes += sum(piece.nbytes for piece in sent)
            self.in_flight += 1
            landing = [torch.empty_like(piece) for piece in received] if late else received
            started = start(engine, sent, landing)

            def finish():
                started.wait()
                self.in_flight -= 1
                for piece, arrived in zip(received, landing, strict=True):
                    piece.copy_(arrived)

            return SimpleNamespace(wait=finish, wait_for=started.wait_for)

        communicator._Engine.start_exchange = start_exchange  # The process ends with its test.
