"""Training text: read it, turn it into byte tokens, and cut random batches from it."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TextError(Exception):
    """The file cannot be trained on. The message says why."""


def python_reference() -> str:
    """The language reference that ships with Python, less its indentation and ruled lines."""
    text = "\n".join(dict.fromkeys(topics.values()))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if any(map(str.isalpha, line)))


def read_text(path: Path, min_bytes: int) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 text: {error}") from error

    if not text.strip():
        raise TextError(f"{path} is empty")
    if len(CONTROL_CHARACTERS.findall(text)) > len(text) / 20:
        raise TextError(f"{path} is not UTF-8 text: it is full of control characters")
    if (size := len(text.encode())) < min_bytes:
        raise TextError(f"{path} is too short: {size} bytes of text, and {min_bytes} are needed")
    return text


def encode(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def decode(tokens: Tensor) -> str:
    """Text that is safe to print: a young model may emit any byte."""
    return CONTROL_CHARACTERS.sub("", bytes(tokens.tolist()).decode(errors="replace"))


def random_batch(tokens: Tensor, rows: int, length: int) -> Tensor:
    starts = torch.randint(len(tokens) - length + 1, (rows, 1))
    return tokens[starts + torch.arange(length)].long()
