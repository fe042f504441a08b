"""What must hold for any shape, grouping and options."""

from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

import gatequant as gq
from helpers import (
    ACTIVATIONS,
    DTYPES,
    FORMATS,
    GATES,
    LAYOUTS,
    SCALE_RULES,
    arrays,
    assert_same,
    poison,
    randn,
    raw,
    to_numpy,
    wide,
)

sizes = st.integers(0, 200) | st.sampled_from([1, 31, 32, 33, 64, 127, 128, 129, 257])
glu_options = st.fixed_dictionaries(
    dict(
        activation=st.sampled_from(ACTIVATIONS), limit=st.sampled_from([None, 1.5]), up_bias=st.sampled_from([0.0, 1.0])
    )
)


@st.composite
def cases(draw):
    """A matrix, and the MX options to quantize it with."""
    fmt, rows, cols = draw(st.sampled_from(FORMATS)), draw(sizes), draw(sizes)
    options = dict(fmt=fmt, scale_rule=draw(st.sampled_from(SCALE_RULES)), layout=draw(st.sampled_from(LAYOUTS)))
    if fmt in ("e2m1", "e1m2"):
        cols += cols % 2
        options["rounding"] = draw(st.sampled_from(["rint", "floor", "round"]))
    if draw(st.booleans()):
        ends = sorted(draw(st.lists(st.integers(0, rows) | st.just(rows), min_size=1, max_size=6)))
        options["group_ends"] = torch.tensor(ends, dtype=draw(st.sampled_from([torch.int32, torch.int64])))
        options["allow_unused_rows"] = ends[-1] < rows
    return wide(rows, cols, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 99))), options


@given(cases())
def test_any_layout_holds_each_group_quantized_alone(case):
    v, options = case
    ends = options["group_ends"].tolist() if "group_ends" in options else [len(v)]
    alone = {key: value for key, value in options.items() if key not in ("layout", "group_ends")}
    parts = [gq.mx_quant(v[a:b], **alone) for a, b in pairwise([0, *ends])]
    unread = torch.zeros(len(v) - ends[-1], v.shape[1])
    v[ends[-1] :] = torch.nan
    for side in gq.mx_quant(v, **options):
        assert_same(side.dequantize(), torch.cat([*(getattr(part, side.axis).dequantize() for part in parts), unread]))


@given(cases())
def test_the_column_side_is_the_row_side_of_the_transpose(case):
    v, options = case
    options.pop("group_ends", None)
    v = v[: len(v) // 2 * 2]
    assert_same(gq.mx_quant(v, **options).col.dequantize().t(), gq.mx_quant(v.t(), **options).row.dequantize())


@given(cases())
def test_one_axis_equals_that_side_of_both(case):
    v, options = case
    row, col = gq.mx_quant(v, axes="row", **options), gq.mx_quant(v, axes="col", **options)
    assert (row.col, col.row) == (None, None)
    assert_same((row, col), gq.mx_quant(v, **options))


@given(cases(), glu_options, st.sampled_from(GATES))
def test_every_byte_is_written_and_numpy_agrees(case, glu, gate):
    v, mx = case
    x, weight = randn(len(v), 2 * v.shape[1], dtype=v.dtype), randn(len(v), dtype=torch.float32)
    glu = glu | dict(gate=gate, row_weight=weight)
    for function, tensors, options in [
        (gq.mx_quant, [v], mx),
        (gq.glu_mx_quant, [x], glu | mx),
        (gq.glu_backward_mx_quant, [v, x], glu | mx),
        (gq.glu_quant, [x], glu),
        (gq.glu_quant, [x], glu | dict(block=128, fmt="e4m3")),
    ]:
        out = function(*tensors, **options)
        for array in arrays(out):
            array.view(torch.int8 if array.itemsize == 1 else torch.int32).zero_()
        zeroed = [raw(array) for array in arrays(function(*tensors, **options, out=out))]
        assert_same([raw(array) for array in arrays(function(*tensors, **options, out=poison(out)))], zeroed)
        options = {key: to_numpy(value) if torch.is_tensor(value) else value for key, value in options.items()}
        assert_same(function(*map(to_numpy, tensors), **options), out)


@given(cases(), glu_options)
def test_the_gates_place_changes_nothing_else(case, glu):
    up, mx = case
    gate = randn(*up.shape, dtype=up.dtype)
    left = gq.glu_mx_quant(torch.cat([gate, up], 1), **glu, **mx)
    assert_same(gq.glu_mx_quant(torch.cat([up, gate], 1), gate="right", **glu, **mx), left)
    assert_same(gq.glu_mx_quant(torch.stack([gate, up], 2).flatten(1), gate="interleaved", **glu, **mx), left)


@given(cases(), glu_options, st.sampled_from([torch.clone, to_numpy]))
def test_a_pair_gives_the_bytes_of_its_concatenation(case, glu, host):
    up, mx = case
    gate, grad = (randn(*up.shape, dtype=up.dtype, seed=seed) for seed in (0, 1))
    mx = {key: host(value) if torch.is_tensor(value) else value for key, value in mx.items()}
    pair, x = (host(gate), host(up.repeat(1, 2))[:, : up.shape[1]]), host(torch.cat([gate, up], 1))
    calls = [
        lambda x: gq.glu_mx_quant(x, **glu, **mx),
        lambda x: gq.glu_backward_mx_quant(host(grad), x, **glu, **mx),
        lambda x: gq.glu_quant(x, **glu),
        lambda x: gq.gate_gelu_quant(x, host(torch.full(up.shape[1:], 9.0))),
        lambda x: () if up.itemsize == 4 else gq.swiglu_mx_quant_with_dual_axis(x),
    ]
    assert_same([run(pair) for run in calls], [run(x) for run in calls])
    assert [run(pair).col.shape for run in calls[:2]] == [up.shape, x.shape]
