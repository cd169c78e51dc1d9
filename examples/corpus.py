"""Training text: read it, turn it into byte tokens, and cut random batches from it."""

import codecs
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class TextError(Exception):
    """The file cannot be trained on. The message says why."""


def python_reference() -> str:
    """The language reference that ships with Python, less its indentation and ruled lines."""
    text = "\n".join(dict.fromkeys(topics.values()))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if any(map(str.isalpha, line)))


def guess_encoding(data: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # In unmarked UTF-16, Latin letters leave every other byte zero.
    for encoding, high_bytes in (("utf-16-le", data[1::2]), ("utf-16-be", data[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    # A few bad bytes among many good sequences are damaged UTF-8, not another encoding.
    as_utf8 = data.decode("utf-8", errors="replace")
    non_ascii = len(as_utf8) - len(as_utf8.encode("ascii", errors="ignore"))
    return "cp1252" if as_utf8.count(REPLACEMENT) > non_ascii / 2 else "utf-8"


def read_text(path: Path, min_bytes: int) -> str:
    """Read a text file in any common encoding, with Unix line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error

    encoding = guess_encoding(data)
    text = data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise TextError(f"{path} is empty")
    if len(CONTROL_CHARACTERS.findall(text)) > len(text) / 20:
        raise TextError(f"{path} holds binary data, not text")
    if (size := len(text.encode())) < min_bytes:
        raise TextError(f"{path} is too short: {size} bytes of text, and {min_bytes} are needed")

    if encoding == "cp1252":
        print(f"note: {path} is not UTF-8, so it was read as Windows-1252", file=sys.stderr)
    if damaged := text.count(REPLACEMENT):
        print(f"note: {path} has {damaged} unreadable characters", file=sys.stderr)
    return text


def encode(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def decode(tokens: Tensor) -> str:
    """Text that is safe to print: a young model may emit any byte."""
    return CONTROL_CHARACTERS.sub("", bytes(tokens.tolist()).decode(errors="replace"))


def random_batch(tokens: Tensor, rows: int, length: int) -> Tensor:
    starts = torch.randint(len(tokens) - length + 1, (rows, 1))
    return tokens[starts + torch.arange(length)].long()
