"""Short real runs of the example's GPT, and the logs that they leave."""

import json
import sys
from pathlib import Path

import torch

import halfstep

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
import corpus
from gpt import GPT, Config

SMALL = Config(context=16, width=32, layers=2, heads=2)


def read_log(path, kind=None):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    lines = [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]
    return [line for line in lines if kind in (None, line["type"])]


class Run:
    """The same model on every rank, and batches that follow from `seed`."""

    def __init__(self, dtype=torch.bfloat16, seed=0, **options):
        torch.manual_seed(0)
        self.model = GPT(SMALL).to(dtype)
        self.opt = halfstep.AdamW(self.model, lr=3e-3, max_grad_norm=1.0, **options)
        self.tokens = corpus.encode(corpus.python_reference()).to(torch.get_default_device())
        torch.manual_seed(seed)

    def batch(self):
        return corpus.random_batch(self.tokens, 16, SMALL.context + 1)

    def step(self, batch=None):
        loss = self.model.loss(self.batch() if batch is None else batch)
        self.opt.backward(loss)
        self.opt.step()
        self.opt.zero_grad()
        self.opt.log(loss=loss)
        return self.opt.report
