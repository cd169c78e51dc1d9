"""TRL's `sft` with examples/sft.yaml, on a tiny model."""

import importlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import halfstep
from ranks import CPU, on_ranks

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    letters = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    by_bytes = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    by_bytes.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_bytes, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(letters), num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def example():
    sys.path.insert(0, str(EXAMPLES))
    return importlib.import_module("finetune_trl")


@on_ranks(1, CPU)  # On a GPU, TRL fetches kernels from the Hub.
def test_sft_resumes_bit_for_bit_and_follows_torch_in_full_and_with_lora(model, tmp_path):
    """The script that `trl sft` starts, without the cost of two more interpreters for each run."""
    torch.set_default_device(None)
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path / "cache")
    halfstep.integrations.register()
    script, steps = importlib.import_module("trl.scripts.sft"), example()
    for lora in (False, True):
        (folder := tmp_path / str(lora)).mkdir()
        common = [
            "--config",
            str(steps.CONFIG),
            *steps.prepare(model, folder),
            f"--use_peft={lora}",
            "--use_cpu=true",
        ]
        resume = ["--resume_from_checkpoint", str(folder / "halfstep" / steps.HALFWAY)]
        for name, own in {"halfstep": [], "resumed": resume, "torch": steps.BY_TORCH}.items():
            arguments = [*common, *own, "--output_dir", str(folder / name)]
            script.main(*script.make_parser().parse_args_and_config(arguments))
        share = steps.off_by(steps.masters(folder / "halfstep" / steps.END), folder, lora)
        assert steps.has_same_bits(folder) and share < 0.02


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("lora", "ranks"), [(False, 1), (True, 1), (False, 2)])
def test_the_trl_program_does_so_too(lora, ranks, model, tmp_path):
    command = [sys.executable, EXAMPLES / "finetune_trl.py", "--model", model, *["--lora"] * lora]
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master_addr", "127.0.0.1", "--master_port", str(free.getsockname()[1])]
        command += ["--", "--nproc_per_node", str(ranks), *address, "--optim_args", "zero=2"]
    local = {"HF_HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, env=os.environ | local, capture_output=True, text=True, timeout=1100
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "has the same bits" in done.stdout
    print(last := done.stdout.splitlines()[-1])
    assert float(re.match(r"The update is (.*)%", last)[1]) < 2
