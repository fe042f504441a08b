"""How each operand of a layer's products is quantized."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

import gatequant as gq
from gatequant._hosts import format_name

Mode: TypeAlias = Literal["qat", "train", "serve"]
Options: TypeAlias = dict[str, Any]

ROW_FORMATS = {"int8": "int8", "fp8": "e4m3"}  # one scale a row, and their names in `quant`
_ELEMENTS = {"mxfp8": "e4m3", "mxfp6": "e2m3", "mxfp4": "e2m1"}
_KEYWORDS = ("scale_rule", "rounding", "seed", "square", "hadamard", "amax")

# Where a format differs from mx_quant's defaults: for weights, activations and, in training, gradients.
_INFERENCE: dict[str, tuple[Options, Options]] = {
    "e2m1": ({"scale_rule": "even"}, {"scale_rule": "even"}),
    "e2m3": ({"scale_rule": "search"}, {}),
    "nvfp4": ({"scale_rule": "search"}, {"amax": "row"}),
    "fp8_block": ({"square": True}, {}),
}
_FP4_TRAINING = ({"square": True}, {"hadamard": True}, {"hadamard": True, "rounding": "stochastic"})
_TRAINING: dict[str, tuple[Options, Options, Options]] = {
    "e2m1": _FP4_TRAINING,
    "nvfp4": _FP4_TRAINING,
    "fp8_block": ({"square": True}, {}, {}),
}


@dataclass(frozen=True)
class Recipe:
    """`weights`, `inputs` and `gradients` are keywords of mx_quant."""

    fmt: str
    mode: Mode
    activations: bool
    weights: Options
    inputs: Options
    gradients: Options

    def __str__(self) -> str:
        return f"fmt={self.fmt}, mode={self.mode}" + ("" if self.activations else ", activations=False")

    def keywords(self, options: Options, device: torch.device, axes: str = "row") -> Options:
        """`options`, ready for one call."""
        keywords = {"fmt": self.fmt, **options}
        if axes == "row":
            keywords.pop("hadamard", None)  # it belongs to the column side
        if options.get("rounding") != "stochastic":
            keywords.pop("seed", None)
        elif options.get("seed") is None:
            keywords["seed"] = torch.randint(2**62, (1,), device=device)
        return keywords

    def weight_keywords(self, weight: torch.Tensor) -> Options:
        """For [O, I], or for stacked [E, O, I], where each expert is quantized as if it stood alone."""
        keywords = self.keywords(self.weights, weight.device)
        if weight.ndim == 3:
            experts, rows, _ = weight.shape
            keywords["group_ends"] = torch.arange(1, experts + 1, dtype=torch.int32, device=weight.device) * rows
            if self.fmt == "nvfp4":
                keywords.setdefault("amax", "group")
        return keywords

    def check_widths(self, outputs: int, inputs: int) -> None:
        """Raises ValueError where the format's packed codes would not fill a row."""
        if self.fmt not in ROW_FORMATS:
            for width in (inputs, outputs) if self.mode == "train" else (inputs,):
                gq.mx_quant(torch.empty(0, width, dtype=torch.float32, device="cpu"), fmt=self.fmt)


def make_recipe(fmt: object, mode: Mode, activations: bool, overrides: Options) -> Recipe:
    name = format_name(fmt)
    name = _ELEMENTS.get(name, name)
    if mode not in ("qat", "train", "serve"):
        raise ValueError(f'mode is {mode!r}, but must be "qat", "train" or "serve"')
    if unknown := [keyword for keyword in overrides if keyword not in _KEYWORDS]:
        raise TypeError(f"{unknown[0]} is given, but the keywords of mx_quant that apply are {', '.join(_KEYWORDS)}")
    if mode == "train" and not activations:
        raise ValueError('activations is False, but "train" quantizes every operand: use mode="qat"')
    if mode != "train" and overrides.get("hadamard"):
        raise ValueError(f'hadamard is set, but is for the weight gradient of mode="train", not for "{mode}"')
    if name in ROW_FORMATS:
        if mode != "serve":
            raise ValueError(f'fmt is "{name}", which needs mode="serve", not "{mode}"')
        if overrides:
            raise ValueError(f'{next(iter(overrides))} is given, but fmt="{name}" takes no keyword of mx_quant')
        return Recipe(name, mode, activations, {}, {}, {})

    defaults = _TRAINING.get(name, ({}, {}, {})) if mode == "train" else (*_INFERENCE.get(name, ({}, {})), {})
    weights, inputs, gradients = (
        {key: value for key, value in (options | overrides).items() if value is not None and key != not_for_it}
        for options, not_for_it in zip(defaults, ("hadamard", "square", "square"), strict=True)
    )
    recipe = Recipe(name, mode, activations, weights, inputs, gradients)
    _rehearse(recipe)
    if "seed" in inputs and "stochastic" not in (inputs.get("rounding"), gradients.get("rounding")):
        raise ValueError("seed is given, but nothing is rounded stochastically")
    return recipe


def _rehearse(recipe: Recipe) -> None:
    """Has the kernels refuse a bad option now, and not in the first pass."""
    axes: Any = "both" if recipe.mode == "train" else "row"
    for options in (recipe.weights, recipe.inputs, recipe.gradients):
        arrays = [value for value in options.values() if isinstance(value, torch.Tensor)]
        sample = torch.zeros(1, 32, dtype=torch.float32, device=arrays[0].device if arrays else "cpu")
        keywords = recipe.keywords({"seed": 0, **options}, sample.device, axes)
        gq.mx_quant(sample, axes=axes, layout="gemm" if options.get("hadamard") else "plain", **keywords)
