"""Lets torch.load and exported programs take and return the result types."""

from collections.abc import Iterable
from typing import Any

from torch.export import register_dataclass
from torch.serialization import add_safe_globals
from torch.utils import _pytree

from gatequant._hosts import format_name
from gatequant._results import DualAxis, MxPair, MxTensor, ScaledRows

_GRAPH_VALUES = ("data", "scales", "shape", "group_ends", "unpadded_ends")


def _flatten_with_keys(side: MxTensor[Any]) -> tuple[list[tuple[Any, Any]], str]:
    values = [(_pytree.GetAttrKey(name), getattr(side, name)) for name in _GRAPH_VALUES]
    # The rest is kept out of the graph, which cannot be loaded if it returns a string.
    flags = ["allow_unused_rows"] if side.allow_unused_rows else []
    return values, " ".join([format_name(side.fmt), side.axis, side.layout, *flags])


def _flatten(side: MxTensor[Any]) -> tuple[list[Any], str]:
    values, words = _flatten_with_keys(side)
    return [value for _, value in values], words


def _unflatten(values: Iterable[Any], words: str) -> MxTensor[Any]:
    fmt, axis, layout, *flags = words.split()
    fields: dict[str, Any] = {"fmt": fmt, "axis": axis, "layout": layout} | dict.fromkeys(flags, True)
    return MxTensor(**dict(zip(_GRAPH_VALUES, values, strict=True)), **fields)


_pytree.register_pytree_node(
    MxTensor, _flatten, _unflatten, serialized_type_name="gatequant.MxTensor", flatten_with_keys_fn=_flatten_with_keys
)
register_dataclass(MxPair, serialized_type_name="gatequant.MxPair")
for _named in (DualAxis, ScaledRows):
    _pytree._register_namedtuple(_named, serialized_type_name=f"gatequant.{_named.__name__}")
add_safe_globals([DualAxis, MxPair, MxTensor, ScaledRows])
