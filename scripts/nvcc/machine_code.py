"""Reads nvdisasm's listing of a cubin: its kernels, their loops, and each loop's usual path."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

WIDE = 16
PACK = 8  # The elements that a thread takes at once.
LINE = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@!?U?P\w+ )?\s*([\w.]+)\s*(.*?)\s*;")
REGISTER = re.compile(r"\bR(\d+)")
SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
# The first operand of these is no register that they write.
WITHOUT_RESULT = {"ST", "STG", "STL", "STS", "RED", "REDG", "BRA", "BRX", "WARPSYNC"}


@dataclass(frozen=True)
class Instruction:
    guard: str
    name: str
    modifiers: tuple[str, ...]
    operands: str

    @property
    def is_load(self) -> bool:
        return self.name in ("LDG", "LD")

    @property
    def is_store(self) -> bool:
        return self.name in ("STG", "ST")

    @property
    def is_wide(self) -> bool:
        return (self.is_load or self.is_store) and self.size >= WIDE

    @property
    def is_narrow(self) -> bool:
        return (self.is_load or self.is_store) and self.size < WIDE

    @property
    def is_fp64(self) -> bool:
        converts = self.name in ("F2F", "F2I", "I2F", "FRND") and "F64" in self.modifiers
        return converts or self.name in ("DADD", "DMUL", "DFMA", "DSETP", "DMNMX")

    @property
    def size(self) -> int:
        """The bytes that a load or store moves."""
        return next((SIZES[m] for m in self.modifiers if m in SIZES), 4)

    def registers(self) -> tuple[set[int], set[int]]:
        """Those written, and those read. Only a load's result counts with its full width."""
        first, _, rest = self.operands.partition(",")
        if self.name in WITHOUT_RESULT:
            first, rest = "", self.operands
        elif self.name in ("LOP3", "SHFL") and not REGISTER.search(first):
            first, _, rest = rest.partition(",")  # A predicate comes before the result.
        width = max(self.size // 4, 1) if self.is_load else 1
        written = {int(r) + k for r in REGISTER.findall(first) for k in range(width)}
        return written, set(map(int, REGISTER.findall(rest)))


@dataclass(eq=False)
class Block:
    """Instructions that are entered only at the first, and left only after the last."""

    code: list[Instruction] = field(default_factory=list)
    successors: list["Block"] = field(default_factory=list)

    @property
    def narrow(self) -> list[Instruction]:
        """Its narrow accesses, but for those that run only in place of a 16-byte one."""
        guards = {i.guard for i in self.code if i.is_wide and i.guard}
        opposites = {g.replace("!", "") if "!" in g else g.replace("@", "@!") for g in guards}
        return [i for i in self.code if i.is_narrow and i.guard not in opposites]

    @property
    def is_detour(self) -> bool:
        """Whether it calls a slow path, as of a division, or moves a pack element by element."""
        elements = sum(i.size < 8 for i in self.narrow)
        return elements >= PACK or any(i.name == "CALL" for i in self.code)


@dataclass
class Loop:
    """The blocks of one iteration, without detours, each before its successors."""

    blocks: list[Block]

    @cached_property
    def code(self) -> list[Instruction]:
        return [instruction for block in self.blocks for instruction in block.code]

    def onward(self, block: Block) -> list[Block]:
        later = self.blocks[self.blocks.index(block) + 1 :]
        return [successor for successor in block.successors if successor in later]

    def longest_path(self) -> int:
        """The most instructions that an iteration can issue."""
        lengths: dict[Block, int] = {}
        for block in reversed(self.blocks):
            rest = max((lengths[successor] for successor in self.onward(block)), default=0)
            lengths[block] = len(block.code) + rest
        return lengths[self.blocks[0]]

    def late_loads(self) -> int:
        """The loads that come after an instruction which waits for an earlier load."""
        late = 0
        loading: dict[Block, set[int]] = {block: set() for block in self.blocks}
        waited = dict.fromkeys(self.blocks, False)
        for block in self.blocks:
            for instruction in block.code:
                written, read = instruction.registers()
                waited[block] |= bool(read & loading[block])
                if instruction.is_load:
                    late += waited[block]
                    loading[block] |= written
                elif not instruction.guard:
                    loading[block] -= written
            for successor in self.onward(block):
                loading[successor] |= loading[block]
                waited[successor] |= waited[block]
        return late


def cut_into_blocks(listing: str) -> Block:
    """Returns a kernel's first block, from which all others are reached."""
    entry = block = Block()
    labelled: dict[str, Block] = {}
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\.L_\w+):", line):
            following = labelled.setdefault(label[1], Block())
            block.successors.append(following)
            block = following
        elif parts := LINE.match(line):
            name, *modifiers = parts[2].split(".")
            if name == "CALL" and ".L_" in parts[3]:
                name = "BRA"  # For sm_80, ptxas leaves a long loop by a call that never returns.
            block.code.append(Instruction(parts[1] or "", name, tuple(modifiers), parts[3]))
            if name not in ("BRA", "BRX", "EXIT", "RET"):
                continue
            # BRA.DIV is taken only by a warp whose threads have parted before a shuffle.
            targets = [] if "DIV" in modifiers else re.findall(r"\.L_\w+", parts[3])
            block.successors += [labelled.setdefault(target, Block()) for target in targets]
            following = Block()
            if parts[1] or (
                name == "BRA" and ("DIV" in modifiers or parts[3][0] != "`")
            ):  # It is conditional.
                block.successors.append(following)
            block = following
    return entry


def in_order(entry: Block) -> list[Block]:
    """Reverse postorder, in which only a loop's back edge leads to an earlier block."""
    finished = []
    seen = {entry}
    stack = [(entry, iter(entry.successors))]
    while stack:
        _, successors = stack[-1]
        if unseen := next((s for s in successors if s not in seen), None):
            seen.add(unseen)
            stack.append((unseen, iter(unseen.successors)))
        else:
            finished.append(stack.pop()[0])
    return finished[::-1]


def reach(starts: list[Block], edges: dict[Block, list[Block]], among: set[Block]) -> set[Block]:
    found = set()
    pending = list(starts)
    while pending:
        if (block := pending.pop()) in among and block not in found:
            found.add(block)
            pending += edges[block]
    return found


def wide_loops(listing: str) -> Iterator[Loop]:
    """A kernel's loops that make a 16-byte access themselves, and can get round with no detour."""
    blocks = in_order(cut_into_blocks(listing))
    place = {block: number for number, block in enumerate(blocks)}
    successors = {block: block.successors for block in blocks}
    predecessors: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)
    ends = {head: [b for b in predecessors[head] if place[b] >= place[head]] for head in blocks}
    bodies = {
        head: reach(ends[head], predecessors, set(blocks[place[head] + 1 :])) | {head}
        for head in blocks
        if ends[head]
    }

    def is_wide(part: set[Block]) -> bool:
        return any(instruction.is_wide for block in part for instruction in block.code)

    def is_narrow(part: set[Block]) -> bool:
        return not is_wide(part) and any(i.is_narrow for block in part for i in block.code)

    for head, body in bodies.items():
        inner = [other for other in bodies.values() if other < body]
        narrow = set().union(*(other for other in inner if is_narrow(other)))
        usual = {block for block in body - narrow if not block.is_detour}
        usual = reach([head], successors, usual) & reach(ends[head], predecessors, usual)
        if is_wide(usual.difference(*inner)):
            yield Loop(sorted(usual, key=place.__getitem__))


def kernels_of(listing: str) -> dict[str, str]:
    """Each kernel's part of a cubin's listing, by its mangled name."""
    _, *parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
