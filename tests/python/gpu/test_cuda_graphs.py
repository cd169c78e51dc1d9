"""Backward and step inside torch.cuda.graph. These need a GPU."""

import pytest
import torch

import halfstep
from helpers import BF16, FP16, INF, adamw, differences, make_params, noise, snapshot

LEARNING_RATES = [0.5, 0.125, 0.0, 0.25]


class Run:
    """Fits one parameter to `target`, which the tests edit in place."""

    def __init__(self, device, dtype=BF16, **options):
        (self.weight,) = make_params(dtype, device, [(71, 67)])
        self.target = noise(self.weight.shape, 0).to(device)
        self.opt = adamw([self.weight], max_grad_norm=0.01, **options)

    def step(self):
        self.opt.zero_grad()
        self.opt.backward((self.weight.float() - self.target).square().mean())
        self.opt.step()

    def warm_up(self):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.step()
        torch.cuda.current_stream().wait_stream(side)
        return self

    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        return graph


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_replays_follow_a_changing_lr_with_the_bits_of_plain_steps(gpu, tensor_lr):
    lr = torch.tensor(0.5, device=gpu) if tensor_lr else 0.5
    graphed, plain = Run(gpu, lr=lr).warm_up(), Run(gpu, lr=0.5).warm_up()
    graph = graphed.capture()
    assert not differences(snapshot(graphed.opt), snapshot(plain.opt))
    for learning_rate in LEARNING_RATES:
        (lr.fill_ if tensor_lr else graphed.opt.set_lr)(learning_rate)
        graph.replay()
        plain.opt.set_lr(learning_rate)
        plain.step()
    assert not differences(snapshot(graphed.opt), snapshot(plain.opt))
    assert graphed.opt.report.step == 1 + len(LEARNING_RATES)
    assert graphed.opt.report.grad_norm == plain.opt.report.grad_norm


def test_a_replay_that_overflows_is_skipped_and_lowers_the_scale(gpu):
    run = Run(gpu, FP16, loss_scale=halfstep.DynamicLossScale(init_scale=64.0)).warm_up()
    graph, before = run.capture(), snapshot(run.opt)
    run.target.fill_(INF)
    graph.replay()
    assert (run.opt.report.skipped, run.opt.loss_scale) == (True, 32.0)
    assert not differences(snapshot(run.opt), before)

    run.target.zero_()
    graph.replay()
    assert (run.opt.report.skipped, run.opt.report.loss_scale) == (False, 32.0)


def test_under_replay_reading_the_report_raises_the_error(gpu):
    run = Run(gpu, max_skipped_steps=2).warm_up()
    graph = run.capture()
    run.target.fill_(INF)
    for _ in range(2):
        graph.replay()
    with pytest.raises(halfstep.NonFiniteError):
        _ = run.opt.report


def test_a_graph_from_before_a_load_takes_no_step_and_says_so(gpu):
    run = Run(gpu).warm_up()
    graph = run.capture()
    run.opt.load_state_dict(Run(gpu).warm_up().opt.state_dict())
    before = snapshot(run.opt)
    graph.replay()
    with pytest.raises(halfstep.StepError, match="Capture it again"):
        _ = run.opt.report
    assert not differences(snapshot(run.opt), before)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("offloaded", [False, True], ids=["first_step", "offloaded"])
def test_a_step_that_cannot_be_captured_is_refused(gpu, offloaded):
    run = Run(gpu, offload=offloaded)
    run.weight.grad = torch.ones_like(run.weight)
    if offloaded:
        run.opt.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(halfstep.StepError, match="graph"):
        run.opt.step()
