"""Fine-tune with TRL's own `trl sft` and sft.yaml, resume, and compare with PyTorch in float32.

pip install trl peft
python examples/finetune_trl.py
python examples/finetune_trl.py --lora
python examples/finetune_trl.py -- --nproc_per_node 2
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import corpus

CONFIG = Path(__file__).with_name("sft.yaml")
HALFWAY, END = "checkpoint-10", "checkpoint-20"
BY_TORCH = ["--dtype", "float32", "--optim", "adamw_torch", "--optim_args", ""]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--lora", action="store_true", help="train a LoRA adapter instead of all weights")
    add("more", nargs="*", help="further arguments of `trl sft`, after --")
    return parser


def prepare(model: str, folder: Path) -> list[str]:
    """Writes the data, and the model in bfloat16 so that all runs start from the same weights."""
    text = corpus.python_reference()
    rows = (json.dumps({"text": text[at : at + 400]}) for at in range(0, 64 * 400, 400))
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("\n".join(rows))
    start = folder / "start"
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(start)
    AutoTokenizer.from_pretrained(model).save_pretrained(start)
    device = [] if torch.cuda.is_available() else ["--use_cpu", "true"]
    return ["--model_name_or_path", str(start), "--dataset_name", str(folder / "data"), *device]


def sft(arguments: list[str]) -> None:
    command = ["-m", "halfstep.run", "trl", "sft", "--config", str(CONFIG), *arguments]
    subprocess.run([sys.executable, *command], check=True, timeout=1800)


def masters(checkpoint: Path) -> dict[str, Tensor]:
    program = shutil.which("halfstep", path=sysconfig.get_path("scripts")) or "halfstep"
    file = checkpoint.parent / "masters.safetensors"
    command = [program, "export", str(checkpoint / "halfstep"), str(file), "--dtype", "fp32"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    # PEFT's own files leave the adapter's name out.
    return {name.replace(".default", ""): value for name, value in load_file(file).items()}


def weights(run: Path, lora: bool) -> dict[str, Tensor]:
    return load_file(run / END / ("adapter_model.safetensors" if lora else "model.safetensors"))


def has_same_bits(folder: Path) -> bool:
    whole, resumed = masters(folder / "halfstep" / END), masters(folder / "resumed" / END)
    return all(torch.equal(whole[name], resumed[name]) for name in whole)


def off_by(found: dict[str, Tensor], folder: Path, lora: bool) -> float:
    """The distance from PyTorch's weights, as a share of how far those have moved."""
    theirs = weights(folder / "torch", lora)
    if lora:  # Half of an adapter starts at zero, and so is its own update.
        start = {name: torch.zeros(()) for name in theirs if "lora_B" in name}
    else:
        start = load_file(folder / "start" / "model.safetensors")

    def distance(other: dict[str, Tensor]) -> float:
        return math.hypot(*((theirs[name].double() - other[name]).norm() for name in start))

    return distance(found) / distance(start)


def main() -> None:
    options = make_parser().parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        common = [*prepare(options.model, folder), *["--use_peft", "true"] * options.lora]

        def run(name: str, *own: str) -> Path:
            sft([*common, *options.more, *own, "--output_dir", str(folder / name)])
            return folder / name

        ours = masters(run("halfstep") / END)
        run("resumed", "--resume_from_checkpoint", str(folder / "halfstep" / HALFWAY))
        run("torch", *BY_TORCH)
        same, share = has_same_bits(folder), off_by(ours, folder, options.lora)
    print(f"The resumed run has {'the same' if same else 'OTHER'} bits.")
    print(f"The update is {share:.2%} from that of PyTorch's AdamW on float32 weights.")
    sys.exit(not same)


if __name__ == "__main__":
    main()
