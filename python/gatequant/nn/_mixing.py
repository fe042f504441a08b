"""Gives a model's own module a new forward method, and leaves it an instance of its class."""

from functools import cache
from typing import Any

from torch import nn


class Converted(nn.Module):
    """The base of what is mixed into a model's own class."""

    mixed_from: tuple[type, type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle could not find the mixed class by its name."""
        if "mixed_from" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _new_mixed, self.mixed_from, self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def mixed_class(mixin: type, original: type) -> type[nn.Module]:
    """It keeps the original's name, by which transformers and accelerate know a class."""
    return type(original.__name__, (mixin, original), {"mixed_from": (mixin, original)})


def _new_mixed(mixin: type, original: type) -> nn.Module:
    return object.__new__(mixed_class(mixin, original))
