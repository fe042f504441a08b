"""Lets exported programs take and return the result types, and be saved."""

from collections.abc import Iterable
from typing import Any

from torch.export import register_dataclass
from torch.utils import _pytree

from gatequant._results import DualAxis, MxPair, MxTensor, ScaledRows

_GRAPH_VALUES = ("data", "scales", "shape", "group_ends", "unpadded_ends")
_WORDS = ("fmt", "axis", "layout")  # kept out of the graph, which cannot be loaded if it returns a string


def _flatten_with_keys(side: MxTensor[Any]) -> tuple[list[tuple[Any, Any]], str]:
    values = [(_pytree.GetAttrKey(name), getattr(side, name)) for name in _GRAPH_VALUES]
    return values, " ".join(getattr(side, name) for name in _WORDS)


def _flatten(side: MxTensor[Any]) -> tuple[list[Any], str]:
    values, words = _flatten_with_keys(side)
    return [value for _, value in values], words


def _unflatten(values: Iterable[Any], words: str) -> MxTensor[Any]:
    fields: dict[str, Any] = dict(zip((*_GRAPH_VALUES, *_WORDS), (*values, *words.split()), strict=True))
    return MxTensor(**fields)


_pytree.register_pytree_node(
    MxTensor, _flatten, _unflatten, serialized_type_name="gatequant.MxTensor", flatten_with_keys_fn=_flatten_with_keys
)
register_dataclass(MxPair, serialized_type_name="gatequant.MxPair")
for _named in (DualAxis, ScaledRows):
    _pytree._register_namedtuple(_named, serialized_type_name=f"gatequant.{_named.__name__}")
