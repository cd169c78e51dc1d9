"""What the tests of checkpoints share: a small run, and ways to damage its files."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch
from torch import nn

import halfstep
from helpers import BF16, INF, adamw, noise

PROGRAM = shutil.which("halfstep", path=sysconfig.get_path("scripts")) or shutil.which("halfstep")


def program(*words, code=0, **options):
    command = [PROGRAM, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == code, done.stderr
    return done


class Small(nn.Module):
    """It has buffers, a frozen weight, a tied one, and a kernel that is not row-major."""

    def __init__(self, dtype=BF16, device=None, seed=0, channels=3):
        super().__init__()
        self.conv = nn.Conv2d(channels, 5, 3)
        self.norm = nn.BatchNorm2d(5)
        self.embed = nn.Embedding(7, 5)
        self.head = nn.Linear(5, 7)
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad_(False)
        for i, tensor in enumerate(self.state_dict().values()):
            tensor.copy_(noise(tensor.shape, 100 * seed + i) if tensor.dim() else seed)
        self.to(device, dtype, memory_format=torch.channels_last)


class Calibrated(nn.Linear):
    """Its `state` is its extra state."""

    def __init__(self, state):
        super().__init__(2, 2)
        self.state = state
        for tensor in self.parameters():
            tensor.data = noise(tensor.shape, 0)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Run:
    """Its gradients depend on the step alone, so they are the same on any number of ranks."""

    def __init__(self, model=None, **options):
        self.model = Small() if model is None else model
        self.opt = adamw(self.model, **options)

    def train(self, steps, overflow_at=()):
        for step in steps:
            trained = (p for p in self.model.parameters() if p.requires_grad)
            loss = sum(
                (p.double() * noise(p.shape, 1000 * step + i).to(p.device)).sum()
                for i, p in enumerate(trained)
            )
            self.opt.backward(loss * (INF if step in overflow_at else 1))
            self.opt.step()
            self.opt.zero_grad()
        return self

    def save(self, path, **options):
        return halfstep.save(path, self.opt, self.model, **options)

    def load(self, path, **options):
        return halfstep.load(path, self.opt, self.model, **options)

    def state(self):
        """Collective. All that a load may change."""
        saved = self.opt.consolidated_state_dict()
        state = {("model", name): raw(t) for name, t in self.model.state_dict().items()}
        for index, entry in saved["state"].items():
            state |= {(index, key): raw(tensor) for key, tensor in entry.items()}
        return state | {"groups": saved["param_groups"]}


def raw(tensor):
    """Equal only for the same type, shape and bits."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return tensor.dtype, tuple(tensor.shape), bytes(flat.view(torch.uint8).tolist())


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def files_of(folder):
    """By rank."""
    return [folder / file["name"] for file in manifest_of(folder)["files"]]


def contents_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def header_of(file):
    """Where the data begins, and the header."""
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return end, json.loads(data[8:end])


def stored_bytes(folder):
    """Of the tensors alone, by rank."""
    return [header_of(file)[1]["fingerprints"]["data_offsets"][0] for file in files_of(folder)]


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def damage(how, folder, other_save):
    """Returns the name of the file that it spoils, which is the last rank's or the manifest."""
    file = folder / "manifest.json" if "manifest" in how else files_of(folder)[-1]
    data = file.read_bytes()
    match how:
        case "first bit of data":
            flip(file, header_of(file)[0])
        case "last bit of data":
            flip(file, header_of(file)[0] + stored_bytes(folder)[-1] - 1)
        case "bit of fingerprint":
            flip(file, -1)
        case "bit of header":
            flip(file, data.index(b'"shape"') + 9)
        case "bit of header's length":
            flip(file, 5)
        case "bit of manifest":
            flip(file, data.index(b'"lr":') + 8)
        case "cut file" | "cut manifest":
            file.write_bytes(data[:-3])
        case "empty file":
            file.write_bytes(b"")
        case "missing file" | "missing manifest":
            file.unlink()
        case "foreign file":
            file.write_bytes(files_of(other_save)[-1].read_bytes())
    return file.name


DAMAGES = (
    "first bit of data",
    "last bit of data",
    "bit of fingerprint",
    "bit of header",
    "bit of header's length",
    "bit of manifest",
    "cut file",
    "cut manifest",
    "empty file",
    "missing file",
    "missing manifest",
    "foreign file",
)


VERSION_1 = Path(__file__).parents[2] / "data" / "checkpoint_v1"


def version_1_model():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 4), nn.Linear(3, 4))
    model[3].weight = model[2].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("strided", torch.zeros(2, 8))
    model.register_buffer("flat", torch.zeros(3, 3))
    return model.half()
