"""What a call would produce, by the library's own rules, without running it."""

from typing import Any, NamedTuple

import numpy as np

from gatequant import _native


class Output(NamedTuple):
    role: str
    dtype: str  # torch's name for it
    sizes: list[Any]
    column_major: bool


class Description(NamedTuple):
    outputs: list[Output]
    rows: Any
    columns: Any  # of the matrix, or pairs of gate and up
    # What a part's rows or columns must be a multiple of, for its outputs to be slices of the whole's; or 0 for never.
    row_unit: int
    column_unit: int
    swizzled: bool  # the scales


def describe(operator: str, arguments: dict[str, Any]) -> Description:
    """Checks the options. Those that `arguments` lacks take their defaults, and sizes may be symbolic."""
    outputs, *rest = _native.operators[operator].describe(arguments)
    return Description([Output(*output) for output in outputs], *rest)


_ROLES: tuple[str, ...] = ("row_data", "row_scales", "col_data", "col_scales", "padded_ends", "row_weight_grad")
_ROLES += ("row_amax", "row_global_scale", "col_amax", "col_global_scale")
_places: dict[tuple[object, ...], tuple[int, ...]] = {}


def mx_places(operator: str, fmt: str, axes: str, layout: str, grouped: bool, weighted: bool) -> tuple[int, ...]:
    """Where each of _ROLES is among an MX operator's outputs, or -1."""
    options = (operator, fmt, axes, layout, grouped, weighted)
    if (places := _places.get(options)) is None:
        present = {"v": True, "x": True, "group_ends": grouped, "row_weight": weighted}
        arrays = {name: np.empty((0, 0)) for name in present if present[name]}
        outputs = describe(operator, arrays | {"fmt": fmt, "axes": axes, "layout": layout}).outputs
        found = {output.role: place for place, output in enumerate(outputs)}
        places = _places[options] = tuple(found.get(role, -1) for role in _ROLES)
    return places


# As torch.compiler.assume_constant_result does, which would import the compiler.
mx_places._dynamo_marked_constant = True  # type: ignore[attr-defined]
