"""Registers torch.ops.gatequant, with fake kernels that give outputs without data."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from gatequant import _autograd, _native
from gatequant._describe import describe

_native.register_torch_operators(torch._C.__file__, torch.Tensor, torch.nn.Parameter)

OPERATORS = {name: getattr(torch.ops.gatequant, name).default for name in _native.operators}
OPERATORS_INTO = {name: getattr(torch.ops.gatequant, f"{name}_into").default for name in OPERATORS}
EAGER: dict[str, list[Any]] = {}  # for each operator, what calls its two eager forms


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in order: the dispatcher leaves out those that equal their defaults."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def as_returned(op: OpOverload, outputs: list[Any]) -> Any:
    """Outputs in the form that the schema promises: a tensor, a tuple or a list."""
    if len(op._schema.returns) > 1:
        return tuple(outputs)
    return outputs[0] if len(outputs) == 1 else outputs


def _work_round_inductor(tensors: list[torch.Tensor], into: bool) -> None:
    inductor = sys.modules.get("torch._inductor.virtualized")
    if inductor is None or isinstance(inductor.V.fake_mode, inductor.NullHandler):
        return
    # It finds a dtype's size by making a tensor, which deterministic mode cannot do for FP4. The answer is cached.
    with torch.device("meta"):
        torch._inductor.utils.get_dtype_size(torch.float4_e2m1fn_x2)
    if into and torch.__version__ < "2.16.0a0" and any(t.dtype == torch.float8_e8m0fnu for t in tensors):
        raise RuntimeError("out is given, but Inductor needs torch 2.16 or later to compile that for E8M0 scales")


def _fake_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    arguments = named_arguments(op, args, kwargs)
    named = [*arguments.items(), *(("out", output) for output in arguments.get("out", ()))]
    (first, leader), *_ = tensors = [(name, t) for name, t in named if isinstance(t, torch.Tensor)]
    for name, tensor in tensors:  # a single meta tensor brings a whole call here, past the library's check
        if tensor.device != leader.device and not (name == "seed" and tensor.is_cpu):
            where = f"{name} is on {tensor.device}, but {first} is on {leader.device}"
            raise ValueError(f"{where}: all tensors must be on one device")
    _work_round_inductor([tensor for _, tensor in tensors], "out" in arguments)
    if "out" in arguments:
        return None
    outputs = []
    for _, dtype, sizes, column_major in describe(op._opname, arguments).outputs:
        order = sorted(range(len(sizes)), reverse=column_major)
        outputs.append(torch.empty_permuted(sizes, order, dtype=getattr(torch, dtype), device=leader.device))
    return as_returned(op, outputs)


def _fake_quant_each(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[torch.Tensor, int]:
    """Under vmap, each sample is a matrix of its own."""
    op, v = OPERATORS["fake_quant"], arguments[0]
    stochastic = named_arguments(op, arguments, {})["rounding"] == "stochastic"
    if stochastic and info.randomness == "different" and named_arguments(op, dims, {})["seed"] is None:
        raise ValueError(
            'seed is the same for every sample, but vmap has randomness="different": '
            "map over a tensor of seeds, or draw one with torch.randint inside the function"
        )
    if info.batch_size == 0:
        return (v.expand(0, *v.shape) if dims[0] is None else v.movedim(dims[0], 0)).clone(), 0
    samples = [
        [value if dim is None else value.select(dim, index) for value, dim in zip(arguments, dims, strict=True)]
        for index in range(info.batch_size)
    ]
    return torch.stack([op(*sample) for sample in samples]), 0


_library = torch.library.Library("gatequant", "FRAGMENT")
for _op, _into in zip(OPERATORS.values(), OPERATORS_INTO.values(), strict=True):
    torch.library.register_fake(_op, partial(_fake_kernel, _op), lib=_library)
    torch.library.register_fake(_into, partial(_fake_kernel, _into), lib=_library)
    _kernel: Any = _autograd.straight_through_kernel if _op._opname == "fake_quant" else _autograd.kernel
    _library.impl(_op, partial(_kernel, _op), "Autograd", with_keyset=True)
    _library.impl(_into, partial(_autograd.into_kernel, _into), "Autograd", with_keyset=True)
    _library.impl(_into, partial(_autograd.version_kernel, _into), "ADInplaceOrView", with_keyset=True)
    _eager = [getattr(torch.ops.gatequant, f"_{form._opname}").default for form in (_op, _into)]
    EAGER[_op._opname] = [partial(torch._C._dispatch_call_boxed, form._handle) for form in _eager]
    for _form in _eager:
        _library.impl(_form, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_vmap(OPERATORS["fake_quant"], _fake_quant_each, lib=_library)
