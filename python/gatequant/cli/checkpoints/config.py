"""The config.json of a converted folder."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gatequant.cli.checkpoints.formats import MXFP8, Format
from gatequant.cli.checkpoints.selection import (
    BY_ROLE,
    EXPERT,
    IN_A_LAYER,
    ON_THE_SIDE,
    SIDE_BRANCH,
    Selection,
    module_of,
)

# Linear layers that a model may have under no name in its files: a tied head, or one that is renamed on loading.
UNSTORED = [rf"re:(?!.*{IN_A_LAYER.pattern})", r"re:.*\.router$"]


def endings(module: str) -> Iterator[tuple[str, ...]]:
    """The ends of a name, shortest first, each with its numbers open ("*") before it comes with them fixed."""
    parts = module.split(".")
    for start in reversed(range(len(parts))):
        if not parts[start].isdigit() or start == 0:
            yield tuple("*" if part.isdigit() else part for part in parts[start:])
            yield tuple(parts[start:])


def ignore_patterns(left: Iterable[str], quantized: Iterable[str]) -> list[str]:
    """Patterns for the modules that are left alone, by the shortest ends of their names that no quantized one has.

    Loaders rename the front of a name (language_model.model becomes model.language_model), so whole names can miss.
    """

    def unit(module: str) -> str:
        return match[1] if (match := EXPERT.match(module)) else re.sub(r"(?<=\.experts)\..*", "", module)

    taken = {ending for module in set(map(unit, quantized)) for ending in endings(module)}
    patterns = set()
    for module in set(map(unit, left)):
        ending = next((ending for ending in endings(module) if ending not in taken), None)
        parts = (r"\d+" if part == "*" else re.escape(part) for part in ending or module.split("."))
        front = r"(.*\.)?" if ending else ""
        if ending and ending[0] == "model":
            front = r"(.*[._])?"
        patterns.add("re:" + front + r"\.".join(parts) + (r"(\..*)?$" if module.endswith(".experts") else "$"))
    return sorted(patterns)


def quantization_config(fmt: Format, selection: Selection) -> dict[str, Any]:
    weights = [weight for group in selection.groups for weight in group]
    quantized, left = list(map(module_of, weights)), [name.removesuffix(".weight") for name in selection.reasons]
    activations = None
    if fmt.bits == 8 and not any(weight.shape[-1] % fmt.block for weight in weights):
        activations = fmt.description(of_activations=True)
    scheme = {"format": fmt.layout, "weights": fmt.description(), "input_activations": activations}
    groups: dict[str, object] = {"group_0": {"targets": ["Linear"], **scheme}}
    reasons = set(selection.reasons.values())
    if fmt.bits < 8 and reasons - {BY_ROLE} and not any(map(EXPERT.match, quantized)):
        # transformers drops unquantized weights that it stacks or splits on loading, such as experts, unless the
        # first group with a pattern that says "experts" is an FP8 one. This one matches no module.
        nothing = {"targets": ["re:no experts$"], "format": MXFP8.layout, "weights": MXFP8.description()}
        groups["unquantized_experts"] = nothing
    ignore = ignore_patterns(left, quantized) + UNSTORED
    if ON_THE_SIDE in reasons:  # loaders rename those weights to their very ends
        ignore.append(f"re:.*({SIDE_BRANCH.pattern})")
    return {
        "quant_method": "compressed-tensors",
        "format": fmt.layout,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
        # transformers unpacks weights in any case. If it waits for the first pass, it makes them bfloat16 whatever
        # the model's dtype, and cannot build the models that look for each layer's `weight` as they start.
        **({"dequantize": True} if fmt.bits < 8 else {}),
    }


def new_config(old: dict[str, Any], fmt: Format | None, selection: Selection) -> dict[str, Any]:
    config = copy.deepcopy(old)
    is_bfloat16 = fmt in (None, MXFP8)  # transformers unpacks MXFP8 to bfloat16, and then multiplies by nothing else
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.pop("quantization_config", None)
        if is_bfloat16:
            part |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if part.get(key)}
    if is_bfloat16 and not config.get("torch_dtype"):
        config["dtype"] = "bfloat16"
    if fmt is not None:
        config["quantization_config"] = quantization_config(fmt, selection)
    return config
