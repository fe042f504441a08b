"""Lets torch.load and exported programs take and return the result types."""

from collections.abc import Iterable
from typing import Any

from torch.export import register_dataclass
from torch.serialization import add_safe_globals
from torch.utils import _pytree

from gatequant._hosts import format_name
from gatequant._results import DualAxis, MxPair, MxTensor, ScaledRows

_GRAPH_VALUES = ("data", "scales", "shape", "group_ends", "unpadded_ends", "amax", "global_scale")
_FLAGS = ("allow_unused_rows", "square", "hadamard")


def _flatten_with_keys(side: MxTensor[Any]) -> tuple[list[tuple[Any, Any]], str]:
    """What 0.1.0 did not have is left out unless it is set, so that its programs still match their arguments."""
    names = _GRAPH_VALUES[:-2] if side.global_scale is None else _GRAPH_VALUES
    # The rest is kept out of the graph, which cannot be loaded if it returns a string.
    words = [format_name(side.fmt), side.axis, side.layout, *(flag for flag in _FLAGS if getattr(side, flag))]
    words += [] if side.amax_scope == "tensor" else [side.amax_scope]
    return [(_pytree.GetAttrKey(name), getattr(side, name)) for name in names], " ".join(words)


def _flatten(side: MxTensor[Any]) -> tuple[list[Any], str]:
    values, words = _flatten_with_keys(side)
    return [value for _, value in values], words


def _unflatten(values: Iterable[Any], words: str) -> MxTensor[Any]:
    fmt, axis, layout, *others = words.split()
    fields: dict[str, Any] = {"fmt": fmt, "axis": axis, "layout": layout}
    for word in others:
        fields |= {word: True} if word in _FLAGS else {"amax_scope": word}
    return MxTensor(**dict(zip(_GRAPH_VALUES, values, strict=False)), **fields)


_pytree.register_pytree_node(
    MxTensor, _flatten, _unflatten, serialized_type_name="gatequant.MxTensor", flatten_with_keys_fn=_flatten_with_keys
)
register_dataclass(MxPair, serialized_type_name="gatequant.MxPair")
for _named in (DualAxis, ScaledRows):
    _pytree._register_namedtuple(_named, serialized_type_name=f"gatequant.{_named.__name__}")
add_safe_globals([DualAxis, MxPair, MxTensor, ScaledRows])
