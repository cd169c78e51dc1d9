"""card.py JSON: describes the GPU there, and fails if PyTorch cannot use one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch


def main(path: str) -> None:
    if shutil.which("nvidia-smi"):  # For the log: the driver, and who else uses the card.
        subprocess.run(["nvidia-smi"], check=False)
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. ARGS=--no-gpu rehearses without one.")
    card = torch.cuda.get_device_properties(0)
    facts = {
        "name": card.name,
        "architecture": f"{card.major}{card.minor}",
        "bytes": card.total_memory,
        "count": torch.cuda.device_count(),
        "torch": torch.__version__,
    }
    Path(path).write_text(json.dumps(facts, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
