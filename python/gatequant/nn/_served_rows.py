"""Weights that are quantized once, to INT8 or FP8 with a scale for each row."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gatequant as gq
from gatequant.nn import _scaled
from gatequant.nn._glu import GateUp, Glu
from gatequant.nn._ragged import spans
from gatequant.nn._recipes import ROW_FORMATS, Recipe
from gatequant.nn._served_blocks import as_integers

# torch._int_mm is a scalar loop on a CPU without VNNI, and elsewhere it packs the weight again in each call.
_USES_ONEDNN = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()
_ZERO_POINT = 128  # oneDNN is fast only with unsigned activations
_FLIP_SIGN = torch.tensor(_ZERO_POINT, dtype=torch.uint8, device="cpu")
_CUDA_LEAST_ROWS, _CUDA_MULTIPLE = 17, 8


def smoothing(input_amax: Tensor, weight: Tensor, static: bool) -> Tensor:
    """SmoothQuant's factors for the input's channels, which leave each as large as its column of the weight.

    With `static`, they also take the largest input to 127.
    """
    # A channel that calibration found silent may not be so later, and must not drown the others then.
    factors = (weight.abs().amax(dim=0) / input_amax.clamp(min=input_amax.median() / 16)).sqrt()
    usable = factors.isfinite() & (factors > 0)
    factors = factors.where(usable, factors[usable].min() if usable.any() else 1.0)
    return factors * (127 / largest) if static and (largest := (factors * input_amax).max()) > 0 else factors


def _quantize_weight(weight: Tensor, fmt: str) -> tuple[Tensor, Tensor]:
    """In INT8, the sum of each pair of neighbours fits too.

    Without VNNI, an x86 CPU adds two products of an unsigned and a signed byte in 16 bits, and saturates.
    255 * 128 fits, so with these weights every sum is exact.
    """
    width = weight.shape[1]
    if fmt == "int8":
        weight = torch.cat([weight, weight[:, :-1:2] + weight[:, 1::2]], dim=1)
    codes, scales = gq.quant(weight, fmt=ROW_FORMATS[fmt])
    return codes[:, :width].contiguous(), scales.flatten()


def _onednn_product(
    data: Tensor, scales: Tensor, packed: Tensor, code_scales: Tensor, zero_points: Tensor, dtype: torch.dtype
) -> Tensor:
    """oneDNN takes one scale for all of `data`, so those of several rows need a pass of their own."""
    unsigned, one_row = data.view(torch.uint8) ^ _FLIP_SIGN, data.shape[0] == 1
    scale = scales.item() if one_row else 1.0
    y: Tensor = torch.ops.onednn.qlinear_pointwise.default(
        unsigned, scale, _ZERO_POINT, packed, code_scales, zero_points, None, 1.0, 0, dtype, "none", [], ""
    )
    return y if one_row else y.mul_(scales.to(dtype))  # with mixed dtypes, torch would copy y twice


# Inductor compiles oneDNN's product only for frozen weights, so a compiled graph calls it through an operator.
_onednn_operator = torch.library.custom_op("gatequant::onednn_int8_product", _onednn_product, mutates_args=())
_onednn_operator.register_fake(lambda x, _, packed, *rest: x.new_empty(x.shape[0], packed.shape[1], dtype=rest[-1]))


def _integer_sums(data: Tensor, codes: Tensor) -> Tensor:
    if not _scaled.generation(data.device):
        return torch._int_mm(data, codes.T)
    rows, (outputs, inputs) = data.shape[0], codes.shape
    more_outputs, more_inputs = -outputs % _CUDA_MULTIPLE, -inputs % _CUDA_MULTIPLE
    if rows < _CUDA_LEAST_ROWS or more_inputs:
        data = F.pad(data, (0, more_inputs, 0, max(0, _CUDA_LEAST_ROWS - rows)))
    if more_outputs or more_inputs:
        codes = F.pad(codes, (0, more_inputs, 0, more_outputs))
    return torch._int_mm(data, codes.T)[:rows, :outputs]


def _product(data: Tensor, scales: Tensor | None, codes: Tensor, code_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Without `scales`, `data` is not quantized."""
    if scales is None:
        return F.linear(data.to(dtype), (codes.float() * code_scales[:, None]).to(dtype))
    if data.dtype == torch.int8:
        sums = _integer_sums(data, codes)
    elif _scaled.has_product("fp8", data, codes.shape):
        return _scaled.by_rows(data, scales, codes, code_scales).to(dtype)
    else:
        wide = _wide(dtype)
        sums = F.linear(data.to(wide), codes.to(wide))
    return (sums * scales).mul_(code_scales).to(dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Sums would overflow float16 before they are scaled."""
    return torch.float32 if dtype == torch.float16 else dtype


@torch.library.custom_op("gatequant::ragged_row_linear", mutates_args=())
def _ragged_product(
    data: Tensor, scales: Tensor | None, codes: Tensor, code_scales: Tensor, dtype: torch.dtype, ends: Tensor
) -> Tensor:
    y = data.new_empty(len(data), codes.shape[1], dtype=dtype)
    for expert, rows in spans(ends):
        own_scales = None if scales is None else scales[rows].clone()  # CUDA wants them aligned
        y[rows] = _product(data[rows], own_scales, codes[expert], code_scales[expert], dtype)
    return y


_ragged_product.register_fake(lambda x, _, codes, __, dtype, ends: x.new_empty(x.shape[0], codes.shape[1], dtype=dtype))


class RowWeight(nn.Module):
    """[O, I], or stacked [E, O, I]. Inputs are multiplied by `smooth`, and the weight was divided by it.

    With `static`, `smooth` alone takes the hidden values to INT8's range.
    """

    codes: Tensor
    scales: Tensor
    smooth: Tensor | None
    factors: Tensor | None
    """`smooth`, viewed as the float32 that it holds."""
    packed: tuple[Tensor, ...]
    """The weight as oneDNN takes it, or nothing."""

    def __init__(self, recipe: Recipe, weight: Tensor, smooth: Tensor | None = None, static: bool = False) -> None:
        super().__init__()
        self.recipe, self.static, self.fmt = recipe, static, ROW_FORMATS[recipe.fmt]
        parts = [
            _quantize_weight(matrix.float() if smooth is None else matrix / smooth, recipe.fmt)
            for matrix in (weight if weight.ndim == 3 else [weight])
        ]
        codes, scales = (torch.stack(stack) if weight.ndim == 3 else stack[0] for stack in zip(*parts, strict=True))
        self.register_buffer("codes", codes if self.fmt == "int8" else as_integers(codes))
        self.register_buffer("scales", as_integers(scales))
        self.register_buffer("smooth", None if smooth is None else as_integers(smooth))
        self._pack()

    def _plain_codes(self) -> Tensor:
        if self.packed:
            return self.codes.to_dense().T.contiguous()
        return self.codes if self.fmt == "int8" else self.codes.view(torch.float8_e4m3fn)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        weight = self._plain_codes().float() * self.scales.view(torch.float32)[:, None]
        return (weight if self.factors is None else weight * self.factors).to(dtype)

    def operand(self, x: Tensor, ends: Tensor | None = None) -> Any:
        """`x`, as `multiply` takes it."""
        return gq.quant(x, fmt=self.fmt, smooth=self.factors) if self.recipe.activations else (x, None)

    def glu_operand(self, x: GateUp, glu: Glu, ends: Tensor | None = None) -> Any:
        if not self.recipe.activations:
            return glu(x), None
        if (smooth := self.factors) is None or not self.static:
            return gq.glu_quant(x, **glu.keywords(), fmt=self.fmt, smooth=smooth)
        form: Any = "tanh" if glu.activation == "gelu_tanh" else "none"
        data = gq.gate_gelu_quant(x if isinstance(x, tuple) else glu.halves(x), smooth, approximate=form)
        return data, data.new_ones(data.shape[0], 1, dtype=torch.float32)

    def multiply(self, operand: Any, dtype: torch.dtype, ends: Tensor | None = None) -> Tensor:
        if self.packed:
            product: Any = _onednn_operator if torch.compiler.is_compiling() else _onednn_product
            y: Tensor = product(*operand, *self.packed, _wide(dtype))
            return y.half() if dtype == torch.float16 else y
        (data, scales), code_scales = operand, self.scales.view(torch.float32)
        if ends is None:
            return _product(data, scales, self._plain_codes(), code_scales, dtype)
        ragged: Tensor = _ragged_product(data, scales, self._plain_codes(), code_scales, dtype, ends)
        return ragged

    # oneDNN's packed weight cannot be moved, copied or saved, so it is a plain tensor while that goes on.

    def _pack(self) -> None:
        codes, self.packed = self.codes, ()
        self.factors = None if self.smooth is None else self.smooth.view(torch.float32)
        if _USES_ONEDNN and self.fmt == "int8" and self.recipe.activations and codes.is_cpu and codes.ndim == 2:
            self.codes = torch.ops.onednn.qlinear_prepack(codes, None)
            self.packed = self.codes, self.scales.view(torch.float32), codes.new_zeros(len(codes), dtype=torch.int64)

    @contextmanager
    def _unpacked(self) -> Iterator[None]:
        if self.packed:
            self.codes = self._plain_codes()
        try:
            yield
        finally:
            self._pack()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._unpacked():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._unpacked():
            super()._load_from_state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.packed:
            destination[f"{prefix}codes"] = self._plain_codes()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        codes = self._plain_codes() if self.packed else self.codes
        return state | {"_buffers": self._buffers | {"codes": codes}, "packed": (), "factors": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._pack()
