"""A result stands alone, and what 0.1.0 stored still opens."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch

import gatequant as gq
from helpers import CALLS, LAYOUTS, RECIPES, arrays, assert_same, call, poison, randn, to_numpy, wide

each_host = pytest.mark.parametrize("host", [torch.clone, to_numpy], ids=["torch", "numpy"])
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Written by gatequant 0.1.0. The program calls every operator, and results.pt has its inputs and outputs.
STORED = Path(__file__).with_name("stored_0_1_0")


def values(pair):
    return [side.dequantize() for side in pair]


@each_host
@each_layout
@pytest.mark.parametrize("with_out", [False, True])
def test_a_result_owns_its_group_ends(host, layout, with_out):
    v, ends = host(randn(70, 64)), host(torch.tensor([40, 70]))
    out = gq.mx_quant(v, group_ends=[10, 70], layout=layout) if with_out else None
    pair = gq.mx_quant(v, group_ends=ends, layout=layout, out=out)
    ends[0] = 3
    assert_same(values(out or pair), values(gq.mx_quant(v, group_ends=[40, 70], layout=layout)))


@each_host
def test_a_hand_built_out_takes_on_the_calls_description(host):
    v, options = host(randn(64, 64)), dict(fmt="e5m2", group_ends=[10, 50], allow_unused_rows=True)
    wanted = gq.mx_quant(v, **options)
    sides = [gq.MxTensor(side.data, side.scales, (1, 1), axis="row") for side in poison(gq.mx_quant(v, **options))]
    gq.mx_quant(v, **options, out=gq.MxPair(*sides))
    assert_same(values(sides), values(wanted))


@pytest.mark.parametrize("name", CALLS)
def test_a_default_torch_load_opens_a_result(name):
    result, file = call(name, randn(42, 136).requires_grad_(), torch.tensor([5, 42])), io.BytesIO()
    torch.save(result, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(loaded) is type(result)
    assert_same(loaded, result)


@pytest.mark.parametrize("ends", [[5, 42], [5, 30]])
def test_results_can_be_copied_and_pickled(ends):
    pair = gq.mx_quant(to_numpy(randn(42, 136)), layout="gemm", group_ends=ends, allow_unused_rows=ends[1] < 42)
    for clone in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
        assert clone.col.allow_unused_rows == pair.col.allow_unused_rows
        assert_same(values(clone), values(pair))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "gate_gelu"])
def test_results_move(name):
    result = call(name, randn(42, 136), torch.tensor([5, 42]))
    assert_same(result.to("cpu"), result)
    moved = result.to("meta")
    assert [(t.is_meta, t.dtype, t.stride()) for t in arrays(moved)] == [
        (True, t.dtype, t.stride()) for t in arrays(result)
    ]
    for side in moved if isinstance(moved, gq.MxPair) else ():
        assert side is None or side.dequantize().is_meta


@each_host
@pytest.mark.parametrize("layout", ["plain", "gemm"])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_recipe_s_result_describes_itself(host, layout, recipe):
    v = host(wide(300, 260))
    options = recipe | dict(group_ends=[44, 44, 300], layout="plain" if recipe["fmt"] == "mxfp6" else layout)
    for side in copy.deepcopy(gq.mx_quant(v, **options)):
        wanted = gq.fake_quant(v, axis=side.axis, group_ends=[44, 44, 300], **recipe)
        assert_same(side.dequantize("bfloat16"), wanted)
        other_order = side.scales.T.copy().T if host is to_numpy else side.scales.T.contiguous().T
        assert_same(dataclasses.replace(side, scales=other_order, amax=None).dequantize("bfloat16"), wanted)


def test_wrapped_blocks_take_a_dtype_as_their_format():
    row = gq.mx_quant(randn(4, 64)).row
    assert_same(gq.MxTensor(row.data, row.scales, row.shape, row.data.dtype).dequantize(), row.dequantize())


def test_results_stored_by_0_1_0():
    """Their groups stop short, which needed no option then."""
    stored = torch.load(STORED / "results.pt")
    for pair in (stored["short"], pickle.loads((STORED / "short.pickle").read_bytes())):
        assert_same(pair.col.dequantize(), stored["short_values"])


def test_a_program_exported_by_0_1_0():
    stored, program = torch.load(STORED / "results.pt"), torch.export.load(STORED / "program.pt2").module()
    assert_same(program(stored["x"], stored["ends"], stored["side"]), stored["outputs"])


@each_host
@pytest.mark.parametrize("axes", ["both", "row", "col"])
@pytest.mark.parametrize("scope", ["tensor", "group"])
def test_a_given_amax_has_its_true_scope(host, axes, scope):
    v, options = host(randn(70, 64)), dict(fmt="nvfp4", group_ends=[40, 70])
    measured = gq.mx_quant(v, amax=scope, **options)
    for side, wanted in zip(gq.mx_quant(v, amax=measured.row.amax, axes=axes, **options), measured, strict=True):
        if side is not None:
            assert side.amax_scope == scope
            assert_same(side.dequantize(), wanted.dequantize())
