"""Fake kernels: outputs without data, in the shapes that the library's own rule gives."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from gatequant import _native

if TYPE_CHECKING:
    from torch._ops import OpOverload

_MX_FORMAT_OF_CODE = {code: name for name, code in _native.mx_formats.items()}


def named_arguments(op: "OpOverload", args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in order: the dispatcher leaves out those that equal their defaults."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def as_general_call(operator: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The options that decide where things lie, under the names that glu_mx_quant gives them."""
    if operator != "swiglu_mx_quant_with_dual_axis":
        return arguments
    dst_type = arguments["dst_type"]
    if dst_type not in _MX_FORMAT_OF_CODE:
        raise ValueError(f"dst_type is {dst_type}, but must be one of {sorted(_MX_FORMAT_OF_CODE)}")
    general = {"fmt": _MX_FORMAT_OF_CODE[dst_type], "axes": "both", "layout": "paired"}
    return arguments | general | {"group_ends": arguments["group_index"]}


def output_shapes(operator: str, arguments: dict[str, Any]) -> "_native.Shapes":
    if operator == "mx_dequantize":
        return _native.dequantized_shapes(arguments["rows"], arguments["cols"], arguments["dtype"])
    name = "v" if operator == "mx_quant" else "x"
    if arguments[name].ndim == 0:
        raise ValueError(f"{name} has 0 dimensions, but must have 2")
    *leading, width = arguments[name].shape
    rows = math.prod(leading)
    if operator == "gate_gelu_quant":
        return _native.gate_gelu_shapes(rows, width)
    if operator == "glu_quant":
        return _native.glu_quant_shapes(rows, width, arguments["fmt"], bool(arguments["block"]))
    mx = as_general_call(operator, arguments)
    backward = operator == "glu_backward_mx_quant"
    return _native.mx_shapes(
        rows,
        width,
        gated=operator != "mx_quant" and not backward,
        fmt=mx["fmt"],
        axes=mx["axes"],
        layout=mx["layout"],
        groups=None if mx["group_ends"] is None else mx["group_ends"].numel(),
        row_weight_grad=backward and mx["row_weight"] is not None,
    )


def empty_outputs(operator: str, arguments: dict[str, Any], device: torch.device) -> list[torch.Tensor]:
    outputs = []
    for code, sizes, column_major in output_shapes(operator, arguments):
        dtype = getattr(torch, _native.torch_dtypes[code])
        order = list(range(len(sizes)))
        outputs.append(torch.empty_permuted(sizes, order[::-1] if column_major else order, dtype=dtype, device=device))
    return outputs


def as_returned(op: "OpOverload", outputs: list[Any]) -> Any:
    """Outputs in the form that the schema promises: nothing, a tensor, a tuple or a list."""
    returns = op._schema.returns
    if len(returns) != 1:
        return tuple(outputs) if returns else None
    return outputs[0] if len(outputs) == 1 else outputs


def _one_device(arguments: dict[str, Any]) -> torch.device:
    """A single meta tensor brings a whole call here, past the C interface's check."""
    named = [*arguments.items(), *(("out", output) for output in arguments.get("out", ()))]
    (first, device), *others = [(name, t.device) for name, t in named if isinstance(t, torch.Tensor)]
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}: all tensors must be on one device")
    return device


def kernel_for(op: "OpOverload") -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(op, args, kwargs)
        device = _one_device(arguments)
        return None if "out" in arguments else as_returned(op, empty_outputs(op._opname, arguments, device))

    return kernel
