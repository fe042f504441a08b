"""The float32 activations and their derivatives, at every 16-bit gate."""

import pytest
import torch

import exact
import gatequant as gq
from helpers import ACTIVATIONS, DTYPES, GATES, GPT_OSS, assert_same, every_value, randn

RELATIVE_BOUND = 2.0**-16
# The derivatives cross zero, so theirs is absolute. docs/operators.md states both.
DERIVATIVE_BOUND = 2.0**-17
SMALLEST_NORMAL = 2.0**-126

SMOOTH = [name for name in ACTIVATIONS if name != "relu2"]

each_activation = pytest.mark.parametrize(("activation", "alpha"), [*((name, 1.0) for name in SMOOTH), ("silu", 1.702)])
each_16_bit_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def finite_gates(dtype):
    gates = every_value(dtype).float()
    return gates[gates.isfinite()]


def observed_activation(gates, **options):
    """A row of one value has the scale |value| / 127. `up` keeps that scale clear of the subnormals."""
    up = torch.where(gates.abs() < 2.0**60, 2.0**30, 1.0)
    data, scales = gq.glu_quant(torch.stack([gates, up], 1), **options)
    return (data.double() * scales.double()).flatten() / up


def observed_derivative(gates, **options):
    """All 24 bits: finds the least `grad` in [1, 2] that lifts a one-value block into the next binade."""
    x = torch.cat([gates, torch.full_like(gates, 2.0**30)])[None].repeat_interleave(2, 1)

    def gate_gradient(grad_bits):
        grad = grad_bits.view(torch.float32)[None].repeat_interleave(2, 1)
        col = gq.glu_backward_mx_quant(grad, x, fmt="e1m2", axes="col", scale_rule="floor", **options).col
        return col.scales[0, : 2 * len(gates) : 2].double(), col.dequantize()[0, : 2 * len(gates) : 2].sign()

    bits = torch.ones_like(gates).view(torch.int32)
    binade, sign = gate_gradient(bits)
    for bit in reversed(range(23)):
        trial = bits + (1 << bit)
        bits = torch.where(gate_gradient(trial)[0] == binade, trial, bits)
    return sign * 2 * binade / (bits + 1).view(torch.float32).double() / 2.0**30


def activation_errors(dtype, activation, alpha):
    gates = finite_gates(dtype)
    wanted = exact.activate(gates.double(), activation, alpha)
    observed = observed_activation(gates, activation=activation, alpha=alpha)
    in_tail = exact.sigmoid_argument(gates.double(), activation, alpha) < -80
    flushed = (in_tail | (wanted.abs() < SMALLEST_NORMAL)) & (observed == 0)
    return ((observed - wanted).abs() / wanted.abs().clamp(min=SMALLEST_NORMAL))[~flushed]


def derivative_errors(dtype, activation, alpha):
    gates = finite_gates(dtype).double().requires_grad_()
    (wanted,) = torch.autograd.grad(exact.activate(gates, activation, alpha).sum(), gates)
    return (observed_derivative(gates.detach().float(), activation=activation, alpha=alpha) - wanted).abs()


@each_activation
@each_16_bit_type
def test_activation_bound(dtype, activation, alpha):
    assert activation_errors(dtype, activation, alpha).max() <= RELATIVE_BOUND


@each_activation
@each_16_bit_type
def test_derivative_bound(dtype, activation, alpha):
    assert derivative_errors(dtype, activation, alpha).max() <= DERIVATIVE_BOUND


def test_the_float64_forms_are_torchs_activations():
    gates, functional = torch.linspace(-9, 9, 1001, dtype=torch.float64), torch.nn.functional
    torch.testing.assert_close(exact.activate(gates, "silu"), functional.silu(gates))
    torch.testing.assert_close(exact.activate(gates, "gelu"), functional.gelu(gates))
    torch.testing.assert_close(exact.activate(gates, "gelu_tanh"), functional.gelu(gates, approximate="tanh"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_relu2_and_its_gradient_are_torchs(dtype):
    """With bfloat16's 8 bits, every product is exact in float32."""
    x, grad = randn(70, 128).to(dtype), randn(70, 64, seed=1).to(dtype)
    wide = x.float().requires_grad_()
    result = torch.relu(wide[:, :64]).square() * wide[:, 64:]
    assert_same(gq.glu_mx_quant(x, activation="relu2"), gq.mx_quant(result.detach().to(dtype)))
    wanted = gq.mx_quant(torch.autograd.grad(result, wide, grad.float())[0].to(dtype))
    for side, other in zip(gq.glu_backward_mx_quant(grad, x, activation="relu2"), wanted, strict=True):
        assert torch.equal(side.dequantize(), other.dequantize())


@pytest.mark.parametrize("activation", SMOOTH)
def test_a_flushed_tail_keeps_its_sign(activation):
    x = torch.tensor([[-200.0, -3e38, 1.0, -1.0]])
    assert gq.glu_mx_quant(x, activation=activation).row.data.view(torch.uint8).tolist() == [[0x80, 0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("extras", [{}, dict(limit=2.5, up_bias=0.5, row_weight=torch.linspace(-1, 2, 70))])
def test_glu_mx_quant_follows_float64(dtype, gate, activation, extras):
    x, options = randn(70, 2 * 99, dtype=dtype), dict(activation=activation, gate=gate, **extras)
    wanted = exact.glu(x, **options)
    for side in gq.glu_mx_quant(x, **options):
        exact.assert_quantizes(side, wanted, wanted.abs() * RELATIVE_BOUND, dtype)


def test_gpt_oss():
    x = randn(64, 2 * 2880) * 3
    gate, up = x[:, ::2].double().clamp(max=7), x[:, 1::2].double().clamp(-7, 7)
    wanted = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    for side in gq.glu_mx_quant(x, **GPT_OSS):
        exact.assert_quantizes(side, wanted, wanted.abs() * RELATIVE_BOUND, x.dtype)


@pytest.mark.parametrize(("scale_alg", "rule"), [(0, "floor"), (1, "rceil")])
@pytest.mark.parametrize(("activate_left", "gate"), [(True, "left"), (False, "right")])
def test_dual_axis_is_one_setting_of_glu_mx_quant(scale_alg, rule, activate_left, gate):
    x, ends = randn(150, 200, dtype=torch.float16), [0, 44, 44, 150]
    assert_same(
        gq.swiglu_mx_quant_with_dual_axis(x, ends, activate_left=activate_left, scale_alg=scale_alg),
        gq.glu_mx_quant(x, gate=gate, scale_rule=rule, fmt="e5m2", layout="paired", group_ends=ends),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("approximate", "activation"), [("tanh", "gelu_tanh"), ("none", "gelu")])
@pytest.mark.parametrize("clamp", [None, 1.3])
def test_gate_gelu_quant(dtype, approximate, activation, clamp):
    gates = torch.cat([every_value(torch.float16).to(dtype), randn(2**14, dtype=dtype)]).view(-1, 256)
    up, scale = randn(*gates.shape, dtype=dtype, seed=1), torch.linspace(-8, 56, 256)
    options = {} if clamp is None else dict(constrain=True, clamp_value=clamp)
    result = gq.gate_gelu_quant(torch.cat([gates, up], 1), scale, approximate=approximate, **options)

    def finish(gelu):
        v = (gelu.to(dtype) * up).float()
        return ((v if clamp is None else v.clamp(-clamp, clamp)) * scale).nan_to_num(0).round().clamp(-128, 127)

    gelu = exact.activate(gates.double(), activation)
    a, b = finish(gelu * (1 - RELATIVE_BOUND)), finish(gelu * (1 + RELATIVE_BOUND))
    assert result.dtype == torch.int8
    assert ((torch.minimum(a, b) <= result) & (result <= torch.maximum(a, b))).all()
