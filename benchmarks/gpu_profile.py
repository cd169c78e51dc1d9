"""One warm step in each format, for a profiler to record: `ncu --profile-from-start off`."""

import argparse

import torch

from .contenders import Halfstep
from .low_precision import FORMATS
from .workloads import WORKLOADS, random_parameters


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_profile", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2", help="default: gpt2")
    shapes = WORKLOADS[parser.parse_args().workload].shapes
    for name, keywords in FORMATS.items():
        ours = Halfstep(random_parameters(shapes, torch.bfloat16, "cuda"), **keywords)
        for _ in range(2):
            ours.step()
        torch.cuda.synchronize()
        print(f"Profiling: {name}", flush=True)
        with torch.cuda.profiler.profile():
            ours.step()
            torch.cuda.synchronize()
        ours.checked_report()


if __name__ == "__main__":
    main()
