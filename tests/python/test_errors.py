"""Bad arguments get the right exception, with a message that names them, and nothing is written."""

import dataclasses

import numpy as np
import pytest
import torch

import gatequant as gq
from helpers import arrays, poison, randn, raw, to_numpy

X, ONES = randn(4, 8), torch.ones(4)
DUAL, GELU, BACKWARD = gq.swiglu_mx_quant_with_dual_axis, gq.gate_gelu_quant, gq.glu_backward_mx_quant

each_host = pytest.mark.parametrize("host", [torch.clone, to_numpy], ids=["torch", "numpy"])

BAD_VALUES = [
    (DUAL, dict(x=X[:, :7]), r"x has shape \[4, 7\].*even"),
    (DUAL, dict(x=X[None]), "x has 3 dimensions, but must have 2"),
    (DUAL, dict(x=X.view(1, 1, 2, 2, 8)), "x has 5 dimensions"),
    (DUAL, dict(x=X[:, :6], dst_type=40), "x gives 3 columns"),
    (DUAL, dict(x=X, dst_type=37), "dst_type is 37"),
    (DUAL, dict(x=X, dst_type="e3m4"), 'dst_type is "e3m4"'),
    (DUAL, dict(x=X, round_mode="floor"), "round_mode is floor, but e5m2 takes only rint"),
    (DUAL, dict(x=X, round_mode="up"), 'round_mode is "up", but must be rint, floor or round'),
    (DUAL, dict(x=X, round_mode="rint\0!"), 'round_mode is "rint'),
    (DUAL, dict(x=X, dst_type=41, scale_alg=1), "scale_alg is 1"),
    (DUAL, dict(x=X, scale_alg=2), "scale_alg is 2"),
    (DUAL, dict(x=X, max_dtype_value=6), "max_dtype_value is 6"),
    (DUAL, dict(x=X, group_index=[3, 2, 4]), r"group_index\[1\] is 2"),
    (DUAL, dict(x=X, group_index=[-1, 4]), r"group_index\[0\] is -1"),
    (DUAL, dict(x=X, group_index=[2, 3]), r"group_index\[1\] is 3"),
    (DUAL, dict(x=X, group_index=[]), "group_index is empty"),
    (DUAL, dict(x=X, group_index=[[4]]), "group_index has 2 dimensions"),
    (GELU, dict(x=X, scale=ONES[:3]), r"scale has shape \[3\], but must have shape \[4\]"),
    (GELU, dict(x=X, scale=ONES, constrain=True, clamp_value=-1), "clamp_value is -1"),
    (GELU, dict(x=X, scale=ONES, constrain=False, clamp_value=torch.nan), "clamp_value is nan"),
    (GELU, dict(x=X, scale=ONES, approximate="erf"), 'approximate is "erf", but must be tanh or none'),
    (gq.mx_quant, dict(v=X[0, 0]), "v has 0 dimensions"),
    (gq.mx_quant, dict(v=X, group_ends=[5]), r"group_ends\[0\] is 5"),
    *((gq.glu_mx_quant, {"x": X, name: "odd"}, f'{name} is "odd"') for name in ("activation", "gate", "fmt", "axes")),
    *((gq.mx_quant, {"v": X, name: "odd"}, f'{name} is "odd"') for name in ("scale_rule", "rounding", "layout")),
    (gq.glu_mx_quant, dict(x=X, limit=-1), "limit is -1"),
    (gq.glu_mx_quant, dict(x=X, activation="gelu", alpha=2), "alpha is 2"),
    (gq.glu_mx_quant, dict(x=X, row_weight=ONES[:2]), "row_weight has shape"),
    (BACKWARD, dict(grad=X, x=X), r"grad has shape \[4, 8\], but must have shape \[4, 4\]"),
    (gq.glu_quant, dict(x=X, fmt="e5m2"), 'fmt is "e5m2", but must be int8 or e4m3'),
    *((GELU, dict(x=X, scale=ONES, clamp_value=value), f"is {value}, but constrain is left out") for value in (4, 128)),
    (gq.mx_quant, dict(v=X, group_ends=[2, 2]), "counts.*allow_unused_rows"),
    *((gq.mx_quant, dict(v=X, fmt=dtype), 'fmt is "uint8", but must be') for dtype in (np.uint8, torch.uint8)),
    (DUAL, dict(x=X, dst_type=np.uint8), 'dst_type is "uint8"'),
    (gq.mx_quant, dict(v=X, rounding="stochastic"), "seed is missing"),
    (gq.mx_quant, dict(v=X, seed=1), "seed is given, but rounding is rint"),
    (gq.mx_quant, dict(v=X, amax="row", axes="row"), "amax is given, but e4m3"),
    (gq.mx_quant, dict(v=X, fmt="nvfp4", amax="block"), 'is "block", but must be tensor, group or row'),
    (gq.mx_quant, dict(v=X, fmt="nvfp4", amax=ONES), r"amax has shape \[4\]"),
    (gq.mx_quant, dict(v=X, fmt="nvfp4", scale_rule="rceil"), "nvfp4 takes only search"),
    (gq.mx_quant, dict(v=X, hadamard=True), "hadamard is set, but needs the gemm layout"),
    (gq.mx_quant, dict(v=X[:, :6], fmt="mxfp6"), "needs a multiple of 4"),
    (gq.fake_quant, dict(v=X, hadamard=True), "fake_quant does not take it"),
    (gq.fake_quant, dict(v=X, axis="both"), 'axis is "both", but must be row or col'),
    (DUAL, dict(x=X, dst_type="nvfp4"), 'dst_type is "nvfp4"'),
    (gq.quant, dict(v=X, smooth=ONES), r"smooth has shape \[4\], but must have shape \[8\]"),
    (gq.glu_quant, dict(x=X, block=64), "block is 64"),
    (gq.glu_quant, dict(x=X, smooth=ONES[:1]), "smooth has shape"),
]
BAD_TYPES = [
    (DUAL, dict(x=X.float()), "x has dtype float32, but must be float16 or bfloat16"),
    (DUAL, dict(x=X.double().t()), "x has dtype float64, but must be"),
    (DUAL, dict(x=X, group_index=ONES), "group_index has dtype float32, but must be int64 or int32"),
    (DUAL, dict(x=X, scale_alg="0"), "scale_alg"),
    (DUAL, dict(x=X, activate_left="no"), "activate_left"),
    (GELU, dict(x=X, scale=ONES.double()), "scale has dtype float64, but must be float32"),
    (GELU, dict(x=X.short(), scale=ONES.double()), "x has dtype int16"),
    (GELU, dict(x=X, scale=2.0), "scale"),
    (GELU, dict(x=X, scale=None), "scale"),
    (gq.mx_quant, dict(v=X.byte()), "v has dtype uint8"),
    (gq.mx_quant, dict(v=[[1.0]]), "list, but must be a torch tensor or a NumPy array"),
    (gq.mx_quant, dict(v=X, layout=2), "layout"),
    (gq.mx_quant, dict(v=X, out=(X, X)), "out is of type tuple, but must be an MxPair"),
    (gq.glu_quant, dict(x=X, out=X), "out is of type"),
    (BACKWARD, dict(grad=X[:, :4].half(), x=X), "grad has dtype float16, but must be bfloat16"),
]


@each_host
@pytest.mark.parametrize(
    ("error", "function", "arguments", "message"),
    [pytest.param(ValueError, *case, id=case[2]) for case in BAD_VALUES]
    + [pytest.param(TypeError, *case, id=case[2]) for case in BAD_TYPES],
)
def test_refusals(host, error, function, arguments, message):
    with pytest.raises(error, match=message):
        function(**{name: host(value) if torch.is_tensor(value) else value for name, value in arguments.items()})


@pytest.mark.parametrize("dtype", [">f4", object, "U3", "V0", "complex64"])
def test_numpy_dtypes_that_are_not_values(dtype):
    with pytest.raises(TypeError, match=f"v has dtype {str(np.dtype(dtype)).replace('|', '.')},"):
        gq.mx_quant(np.zeros((2, 4), dtype))


@each_host
def test_a_bad_out_is_left_untouched(host):
    x = host(X)
    good = poison(DUAL(x))
    for error, message, out in [
        (ValueError, r"y2 has shape \[3, 4\]", good._replace(y2=good.y2[:3])),
        (ValueError, "y2 has strides", good._replace(y2=good.y2.T)),
        (ValueError, "y2 overlaps y1", good._replace(y2=good.y1)),
        (ValueError, "out holds 3 arrays, but this call makes 4", good[:3]),
        (
            TypeError,
            "mx_scale2 has dtype e5m2, but must be e8m0",
            good._replace(mx_scale2=good.mx_scale2.view(good.y1.dtype)),
        ),
    ]:
        with pytest.raises(error, match=message):
            DUAL(x, out=out)
    with pytest.raises(ValueError, match="group_index"):
        DUAL(x, [3], out=good)
    assert all((raw(array) == 255).all() for array in arrays(good))


@each_host
def test_out_must_not_overlap_an_input(host):
    x = host(X)
    with pytest.raises(ValueError, match="out overlaps x"):
        GELU(x, host(ONES), out=x.view(host(ONES.char()).dtype)[:, :4])


@each_host
def test_out_must_have_the_calls_sides(host):
    with pytest.raises(ValueError, match="out has other sides"):
        gq.mx_quant(host(X), axes="col", out=gq.mx_quant(host(X), axes="row"))


def test_numpy_out_must_be_writeable_and_aligned():
    x = to_numpy(X)
    data, scales = gq.glu_quant(x)
    with pytest.raises(ValueError, match="out is read-only"):
        gq.glu_quant(x, out=(np.broadcast_to(data, data.shape), scales))
    with pytest.raises(ValueError, match=r"out\[1\] is misaligned"):
        gq.glu_quant(x, out=(data, np.zeros((4, 5), np.uint8)[:, :4].view(np.float32)))


def test_kinds_and_devices_do_not_mix():
    with pytest.raises(TypeError, match="scale"):
        GELU(X, ONES.numpy())
    with pytest.raises(TypeError, match="scale"):
        GELU(to_numpy(X), ONES)
    with pytest.raises(TypeError, match="out"):
        GELU(X, ONES, out=np.zeros((4, 4), np.int8))
    with pytest.raises(ValueError, match="scale is on meta, but x is on cpu"):
        GELU(X, ONES.to("meta"))


@each_host
def test_dequantize_refusals(host):
    col = gq.mx_quant(host(X), layout="gemm").col
    with pytest.raises(TypeError, match='dtype is "float64"'):
        col.dequantize(torch.float64)
    with pytest.raises(TypeError, match="out has dtype bfloat16, but must be float32"):
        col.dequantize(out=host(X))
    with pytest.raises(ValueError, match=r"out has shape \[5, 8\]"):
        col.dequantize(out=host(torch.zeros(5, 8)))
    with pytest.raises(ValueError, match="data has shape"):
        dataclasses.replace(col, shape=(40, 8)).dequantize()
    with pytest.raises(ValueError, match=r"shape is \[-1, 8\]"):
        dataclasses.replace(col, shape=(-1, 8)).dequantize()


def test_outputs_that_cannot_be_allocated():
    for x in (X[:1].expand(2**46, 8), np.broadcast_to(to_numpy(X[:1]), (2**46, 8))):
        with pytest.raises(MemoryError):
            gq.mx_quant(x)
    with pytest.raises(torch.OutOfMemoryError):
        gq.mx_quant(X[:1].expand(2**46, 8))
    with pytest.raises(ValueError, match=r"2\^50"):
        gq.mx_quant(X[:1].expand(2**58, 8))


@each_host
def test_none_is_not_a_flag(host):
    with pytest.raises(TypeError, match="activate_left is of type NoneType"):
        DUAL(host(X), activate_left=None)


@each_host
def test_leading_dimensions_must_agree(host):
    x = host(randn(2, 3, 8))
    with pytest.raises(ValueError, match=r"x has leading dimensions \[2, 3\], but grad has \[3, 2\]"):
        BACKWARD(host(randn(3, 2, 4)), x)
    with pytest.raises(ValueError, match=r"row_weight has leading dimensions \[3, 2\], but x has \[2, 3\]"):
        gq.glu_quant(x, row_weight=host(torch.ones(3, 2)))
    for grad_shape, weight_shape in [((6, 4), (2, 3, 1)), ((2, 3, 4), (6,)), ((1, 2, 3, 4), (2, 3))]:
        result = BACKWARD(host(randn(*grad_shape)), x, row_weight=host(torch.ones(weight_shape)))
        assert result.row.shape == (6, 8)


def test_padded_columns_need_their_unpadded_ends():
    col = gq.mx_quant(randn(128, 64), layout="gemm", group_ends=[10, 128]).col
    with pytest.raises(ValueError, match="unpadded_ends is None"):
        dataclasses.replace(col, unpadded_ends=None).dequantize()


@each_host
def test_hand_built_counts_do_not_pass_for_ends(host):
    v = host(randn(128, 64))
    col = gq.mx_quant(v, group_ends=[64, 64], allow_unused_rows=True).col
    assert not col.dequantize()[64:].any()
    with pytest.raises(ValueError, match="counts"):
        gq.MxTensor(col.data, col.scales, col.shape, axis="col", group_ends=col.group_ends).dequantize()


@each_host
def test_bad_pairs(host):
    x = host(X)
    for gate in ("right", "interleaved"):
        with pytest.raises(ValueError, match=f"gate is {gate}, but must be left"):
            gq.glu_quant((x, x), gate=gate)
    with pytest.raises(ValueError, match="activate_left is false"):
        DUAL((x, x), activate_left=False)
    with pytest.raises(ValueError, match=r"up has shape \[4, 4\], but must have shape \[4, 8\]"):
        gq.glu_mx_quant((x, x[:, :4]))
    with pytest.raises(TypeError, match="up has dtype float16, but must be bfloat16"):
        gq.glu_mx_quant((x, host(X.half())))
    for wrong in ((x,), (x, None), [x, x, x]):
        with pytest.raises(TypeError, match="gate and up"):
            gq.glu_quant(wrong)


def test_a_mask_is_not_ignored():
    x, ones = np.ones((4, 8), np.float32), np.ones(4, np.float32)
    with pytest.raises(TypeError, match=r"v is of type .*MaskedArray"):
        gq.mx_quant(np.ma.masked_less(x, 0))
    with pytest.raises(TypeError, match=r"row_weight is of type .*MaskedArray"):
        gq.glu_quant(x, row_weight=np.ma.masked_less(ones, 0))


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[1:]], ids=["whole", "transposed", "offset"])
@pytest.mark.parametrize("kept", [0, 64])
def test_a_freed_storage_is_refused(view, kept):
    w = torch.ones(64, 64)
    v, row = view(w), gq.mx_quant(view(w)).row
    w.untyped_storage().resize_(kept)
    with pytest.raises(ValueError, match=f"v has a storage of {kept} bytes"):
        gq.mx_quant(v)
    with pytest.raises(ValueError, match=f"out has a storage of {kept} bytes"):
        row.dequantize(out=v)


def test_a_shape_of_three_sizes_is_named():
    side = dataclasses.replace(gq.mx_quant(randn(2, 48, 64)).row, shape=(2, 48, 64))
    for use in (side.dequantize, side.to_torchao):
        with pytest.raises(ValueError, match=r"shape is \(2, 48, 64\).*fold"):
            use()


def test_an_earlier_refusal_is_not_blamed_for_a_later_error():
    with pytest.raises(RuntimeError, match="block is 3"):
        torch.ops.gatequant.quant(X, block=3)
    with pytest.raises(NotImplementedError, match="Sparse"):
        gq.quant(X.to_sparse())


@each_host
@pytest.mark.parametrize("seed", [2**64, 2**64 + 5, -(2**63) - 1])
def test_a_seed_must_fit_in_64_bits(host, seed):
    for function in (gq.mx_quant, gq.fake_quant):
        with pytest.raises(ValueError, match=f"seed is {seed}, but must fit"):
            function(host(X), rounding="stochastic", seed=seed)


@each_host
@pytest.mark.parametrize("function", [gq.quant, gq.glu_quant])
def test_float32_scales_refuse_an_mx_name(host, function):
    with pytest.raises(ValueError, match='fmt is "mxfp8"'):
        function(host(X), fmt="mxfp8")


@pytest.mark.parametrize("scalar", [torch.tensor(1.0), np.array(1, np.float32), torch.empty((), device="meta")])
@pytest.mark.parametrize("function", [gq.mx_quant, gq.glu_mx_quant, gq.fake_quant, gq.quant, gq.glu_quant])
def test_a_scalar_needs_one_dimension_more(scalar, function):
    with pytest.raises(ValueError, match="has 0 dimensions, but must have at least 1"):
        function(scalar)


@each_host
@pytest.mark.parametrize("path", ["row.amax", "col.global_scale", "col.group_ends"])
def test_a_hand_built_out_is_told_what_it_lacks(host, path):
    v, options = host(randn(4, 32)), dict(fmt="nvfp4", layout="gemm", group_ends=[4])
    out, (side, field) = gq.mx_quant(v, **options), path.split(".")
    setattr(getattr(out, side), field, None)
    with pytest.raises(ValueError, match=f"out.{path} is None"):
        gq.mx_quant(v, **options, out=out)
