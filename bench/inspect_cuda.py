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
    tiles: int = 1  # if the work is for several


LOADS = (r"LDGSTS\S*\.128", 8)
PLAIN_LOADS = (LOADS[0], 4)
DIVISIONS = (r"MUFU\.RCP", VALUES_PER_THREAD)
GELU_TANH = (r"FFMA.*-2\.3022", 8)  # a constant that only its recipe has
BARRIER = (r"BAR\.", 1)
SCALES = [BARRIER, (r"STG\.E\.U8", 2), BARRIER]
DUAL_AXIS = "mx_kernelILNS_5DtypeE3ELNS_10SourceKindE1E"
NVFP4, FP8_BLOCK, FAKE = (f"general_kernelILNS_5DtypeE3ELNS0_3UseE{use}E" for use in (1, 2, 3))
ACROSS = [(r"LDS\.128", 4), (r"HMNMX2", 8)]
DOWN = [(r"LDS ", 16), (r"SHFL", 1)]
E4M3_RUN = [(r"F2FP\S*E4M3", 8), (r"STG\.E\.128", 1)]
FP4_RUN = [(r"F2FP\.F16", 8), (r"STG\.E\.64", 1)]
FAKE_RUN = [(r"FFMA", 32), (r"F2FP\.BF16", 8), (r"STS\.128", 2)]
# Two divisions make the global scale, and there is one more for each block.
NVFP4_SCALES = [(r"MUFU\.RCP", 4), BARRIER]
NVFP4_SIDE = [*NVFP4_SCALES, (r"STG\.E\.U8", 2), *FP4_RUN * 2, BARRIER]
FP8_BLOCK_MEASURING = [LOADS, DIVISIONS, BARRIER, *DOWN, BARRIER]
FP8_BLOCK_SIDE = [(r"MUFU\.RCP", 2), BARRIER, *E4M3_RUN * 2, BARRIER]
FP8_BLOCK_ENCODING = [BARRIER, *ACROSS, (r"SHFL", 2), *FP8_BLOCK_SIDE * 2]
PATHS = [
    Path(
        "bfloat16 SwiGLU, E4M3, both axes",
        DUAL_AXIS,
        [LOADS, DIVISIONS, *SCALES, *E4M3_RUN * 4, BARRIER],
    ),
    Path(
        "bfloat16 SwiGLU, FP4, both axes",
        DUAL_AXIS,
        [LOADS, DIVISIONS, *SCALES, *FP4_RUN * 4, BARRIER],
    ),
    Path(
        "bfloat16 SwiGLU, NVFP4, both axes",
        NVFP4,
        [LOADS, DIVISIONS, BARRIER, *ACROSS, *NVFP4_SIDE, *DOWN, *NVFP4_SIDE],
    ),
    Path("bfloat16 to NVFP4, rows", NVFP4, [PLAIN_LOADS, BARRIER, *ACROSS, *NVFP4_SIDE]),
    Path(
        "bfloat16 fake NVFP4, rows",
        FAKE,
        [PLAIN_LOADS, BARRIER, *ACROSS, *NVFP4_SCALES, *FAKE_RUN * 2, BARRIER, (r"STG\.E\.128", 4)],
    ),
    Path("bfloat16 SwiGLU, block FP8, both axes", FP8_BLOCK, FP8_BLOCK_MEASURING * 4 + FP8_BLOCK_ENCODING * 4, tiles=4),
    Path(
        "float16 GeGLU, INT8",
        "row_tile_kernelILNS_5DtypeE2ELNS_9ScaleKindE3E",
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

    if "BAR.RED" in cuobjdump("--dump-sass", "--gpu-architecture", "sm_90", file):
        faults.append("a kernel has a barrier with a result, which ptxas may repeat: use Vote, in tile.h")

    print(f"{'sm_90 instructions an element':38} first tile  later tiles")
    for path in PATHS:
        name = next(name for name, _, _ in kernels if path.kernel in name)
        code = parse(cuobjdump("--dump-sass", "--gpu-architecture", "sm_90", "--function", name, file))
        first = shortest_walk(code, path.work)
        later = shortest_walk(code, path.work * 2)[len(first) :]
        values = VALUES_PER_THREAD * path.tiles
        print(f"{path.title:38} {len(first) / values:10.1f} {len(later) / values:12.1f}")
        if arguments.list:
            print(*(instruction.text for instruction in later), sep="\n")
        if path is PATHS[0] and len(later) >= MOST_PER_VALUE * VALUES_PER_THREAD:
            faults.append(f"{path.title} must stay under {MOST_PER_VALUE} instructions an element")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
