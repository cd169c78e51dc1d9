"""What the timings were taken on."""

import os
import platform
import re
from pathlib import Path

import torch

import halfstep


def find_in_file(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None


def describe(device: str) -> str:
    card = f"{torch.cuda.get_device_name()}, " if device == "cuda" else ""
    processor = find_in_file("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    huge_pages = find_in_file("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]")
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        huge_pages = f"{huge_pages} (PyTorch asks for them too)"
    return (
        f"{card}{processor}, {torch.get_num_threads()} threads, "
        f"{halfstep.backends()['cpu']} kernels, huge pages: {huge_pages}, "
        f"PyTorch {torch.__version__}"
    )


def process_bytes(field: str) -> int:
    """This process's resident memory: "VmRSS" now, or "VmHWM" at its peak."""
    return 1024 * int(find_in_file("/proc/self/status", rf"{field}:\s*(\d+)") or 0)


def available_bytes(device: str) -> float:
    """Free memory, or the container's limit where that is less."""
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    free_kib = find_in_file("/proc/meminfo", r"MemAvailable:\s*(\d+)")
    limit = find_in_file("/sys/fs/cgroup/memory.max", r"(\d+)")
    return min(1024 * float(free_kib or "inf"), float(limit or "inf"))
