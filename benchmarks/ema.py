"""The step with an average, beside the plain one and beside torch's recipe with `swa_utils`."""

import statistics

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .contenders import Halfstep, TorchWithMasters
from .timing import ratios_to, time_interleaved
from .workloads import Workload, copy_parameters, random_parameters

DECAY = 0.999


def time_ema(workload: Workload, device: str, rounds: int) -> None:
    print("\nOne step in bf16 with a float32 average of the masters", flush=True)
    parameters = random_parameters(workload.shapes, torch.bfloat16, device)
    plain = Halfstep(copy_parameters(parameters))
    averaging = Halfstep(copy_parameters(parameters), ema=DECAY)
    torchs, average = TorchWithMasters(parameters), get_ema_multi_avg_fn(DECAY)
    averages = [master.detach().clone() for master in torchs.masters]

    def torchs_step() -> None:
        torchs.usual_step(unscale=False)
        average(averages, torchs.masters, 0)

    calls = {
        "halfstep with ema": averaging.step,
        "halfstep without": plain.step,
        "torch's usual recipe and swa_utils": torchs_step,
    }
    seconds = time_interleaved(calls, rounds, device)
    for name, ratio in ratios_to("halfstep with ema", seconds).items():
        print(f"  {name:<36}{1e3 * statistics.median(seconds[name]):>10.1f} ms{ratio:>9.3f}x")
    averaging.checked_report()
    plain.checked_report()
