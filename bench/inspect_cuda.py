"""Checks compiled kernels without a GPU: no stack on any architecture, and the main path's length on sm_90.

    python bench/inspect_cuda.py FILE      (an object or library; cuobjdump and nvdisasm must be on PATH)

The main path is the shortest walk through a kernel's disassembly that does all of a whole tile's work with
wide accesses and no calls. Predicated instructions count, whether or not they take effect.
"""

import argparse
import re
import subprocess
import sys
from collections import deque
from dataclasses import dataclass

VALUES_PER_THREAD = 32
MOST_PER_VALUE = 40


@dataclass
class Path:
    title: str
    kernel: str  # part of a mangled name
    work: list[tuple[str, int]]  # what one thread must do for a tile, in order: a pattern and a count


LOADS = (r"LDGSTS\S*\.128", 8)
DIVISIONS = (r"MUFU\.RCP", VALUES_PER_THREAD)
GELU_TANH = (r"FFMA.*-2\.3022", 8)  # a constant that only its recipe has
BARRIER = (r"BAR\.", 1)
SCALES = [BARRIER, (r"STG\.E\.U8", 2), BARRIER]
DUAL_AXIS = "mx_kernelILNS_5DtypeE3ELNS_10SourceKindE1E"
PATHS = [
    Path(
        "bfloat16 SwiGLU, E4M3, both axes",
        DUAL_AXIS,
        [LOADS, DIVISIONS, *SCALES, *[(r"F2FP\S*E4M3", 8), (r"STG\.E\.128", 1)] * 4, BARRIER],
    ),
    Path(
        "bfloat16 SwiGLU, FP4, both axes",
        DUAL_AXIS,
        [LOADS, DIVISIONS, *SCALES, *[(r"F2FP\.F16", 8), (r"STG\.E\.64", 1)] * 4, BARRIER],
    ),
    Path(
        "float16 GeGLU, INT8",
        "row_tile_kernelILNS_5DtypeE2ELNS_9ScaleKindE2E",
        [LOADS, *[GELU_TANH, (r"F2IP", 4), (r"STG\.E\.64", 1)] * 4],
    ),
]


@dataclass
class Instruction:
    operation: str
    text: str
    successors: list[int]


def cuobjdump(*arguments: str) -> str:
    return subprocess.run(["cuobjdump", *arguments], check=True, capture_output=True, text=True).stdout


def parse(disassembly: str) -> list[Instruction]:
    code = []
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([^\s;]+)([^;]*);", disassembly)
    for index, (predicate, opcode, operands) in enumerate(lines):
        kind = opcode.split(".")[0]
        always = not predicate and "," not in operands
        successors = [] if always and kind in ("BRA", "CALL", "EXIT", "RET") else [index + 1]
        if kind == "BRA":
            successors.append(int(operands.split()[-1], 16) // 16)
        code.append(Instruction(opcode + operands, f"{index * 16:05x} {predicate:6}{opcode}{operands}", successors))
    return code


def shortest_walk(code: list[Instruction], work: list[tuple[str, int]]) -> list[Instruction]:
    """The fewest instructions from the kernel's entry that include `work`."""
    steps = [re.compile(pattern) for pattern, count in work for _ in range(count)]
    queue = deque([(0, 0, [code[0]])])
    seen = set()
    while queue:
        at, done, walk = queue.popleft()
        done += steps[done].match(code[at].operation) is not None
        if done == len(steps):
            return walk
        for following in code[at].successors:
            if following < len(code) and (following, done) not in seen:
                seen.add((following, done))
                queue.append((following, done, [*walk, code[following]]))
    sys.exit(f"No path through the kernel does this work: {work}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--list", action="store_true", help="print each later tile's instructions")
    arguments = parser.parse_args()
    file = arguments.file

    usage = cuobjdump("--dump-resource-usage", file)
    kernels = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)
    architectures = ", ".join(dict.fromkeys(re.findall(r"arch = (sm_\w+)", usage)))
    faults = [f"{name} has {stack} bytes of stack" for name, _, stack in kernels if stack != "0"]
    print(f"{len(kernels)} kernels for {architectures}: {len(faults)} with a stack frame or spills")

    print(f"{'sm_90 instructions an element':36} first tile  later tiles")
    for path in PATHS:
        name = next(name for name, _, _ in kernels if path.kernel in name)
        code = parse(cuobjdump("--dump-sass", "--gpu-architecture", "sm_90", "--function", name, file))
        first = shortest_walk(code, path.work)
        later = shortest_walk(code, path.work * 2)[len(first) :]
        print(f"{path.title:36} {len(first) / VALUES_PER_THREAD:10.1f} {len(later) / VALUES_PER_THREAD:12.1f}")
        if arguments.list:
            print(*(instruction.text for instruction in later), sep="\n")
        if path is PATHS[0] and len(later) >= MOST_PER_VALUE * VALUES_PER_THREAD:
            faults.append(f"{path.title} must stay under {MOST_PER_VALUE} instructions an element")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
