"""Experts that a dense checkpoint stacks in one tensor. Loaders take them quantized only as a matrix each."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gatequant.cli.checkpoints.weights import Weight
from gatequant.cli.console import CommandError
from gatequant.cli.files import Array

# By config.json's model_type: the loaders that take such a model's experts apart as well as stacked.
TAKEN_APART = {
    **dict.fromkeys(("llama4", "llama4_text", "qwen3_5_moe", "qwen3_5_moe_text"), ("transformers", "vllm")),
    "qwen3_vl_moe": ("vllm",),
}
# For these, transformers builds a Linear for each matrix if the model is quantized, and reads only stacks if it is not.
LLAMA4 = ("llama4", "llama4_text")
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def matrices_of(stack: Weight, is_transposed: bool) -> Iterator[Weight]:
    experts, _, leaf = stack.name.rpartition(".")
    for number, matrix in enumerate(stack.stored().reshape(stack.shape)):
        parts = np.split(matrix.T if is_transposed else matrix, len(STACKS[leaf]))
        for name, part in zip(STACKS[leaf], parts, strict=True):
            yield Weight(f"{experts}.{number}.{name}.weight", stack.file, stack.code, part.shape, part)


def unstacked(weights: Sequence[Weight], model_type: object, loaders: Collection[str]) -> list[Weight]:
    if not set(loaders) <= set(TAKEN_APART.get(str(model_type), ())):
        return list(weights)
    result = {weight.name: weight for weight in weights}
    for gate_up in weights:
        down = result.get(gate_up.name.removesuffix("gate_up_proj") + "down_proj")
        if down and gate_up.name.endswith(".experts.gate_up_proj") and len(gate_up.shape) == len(down.shape) == 3:
            is_transposed = gate_up.shape[1] == down.shape[2]  # [E, hidden, 2 * inner] beside [E, inner, hidden]
            for stack in (gate_up, down):
                result |= {part.name: part for part in matrices_of(result.pop(stack.name), is_transposed)}
    return list(result.values())


@dataclass
class Stack(Weight):
    """Matrices of one shape, one above another."""

    parts: list[Weight]

    def values(self, rows: slice, dtype: str = "float32") -> Array:
        height, pieces = len(self.parts[0].data), []
        for index in range(rows.start // height, -(-rows.stop // height)):
            own_rows = slice(max(0, rows.start - index * height), rows.stop - index * height)
            pieces.append(self.parts[index].values(own_rows, dtype).astype(dtype, copy=False))
        return np.concatenate(pieces)


def restacked(weights: Sequence[Weight], model_type: object) -> list[Weight]:
    others: list[Weight] = []
    stacks: dict[tuple[str, str], dict[tuple[int, str], Weight]] = defaultdict(dict)
    for weight in weights:
        match = re.fullmatch(r"(.*\.experts)\.(\d+)\.((?:gate|up|down)_proj)\.weight", weight.name)
        if match and model_type in LLAMA4:
            leaf = next(leaf for leaf, names in STACKS.items() if match[3] in names)
            stacks[match[1], leaf][int(match[2]), match[3]] = weight
        else:
            others.append(weight)
    for (experts, leaf), found in stacks.items():
        count = max(found)[0] + 1
        parts = [found[key] for key in sorted(found)]
        if len(parts) != count * len(STACKS[leaf]) or len({part.shape for part in parts}) != 1:
            raise CommandError(f"the matrices under {experts} are not all there, or differ in shape")
        first, shape = parts[0], (count, len(STACKS[leaf]) * parts[0].shape[0], parts[0].shape[1])
        others.append(Stack(f"{experts}.{leaf}", first.file, "BF16", shape, first.data, parts, is_transposed=True))
    return others
