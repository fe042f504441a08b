"""The activations in float64, from torch's own functions."""

import math

import torch


def activate(gate, activation="silu", alpha=1.0):
    """In forms that keep their relative accuracy far down the negative tail."""
    if activation == "relu2":
        return torch.relu(gate).square()
    if activation == "gelu":
        return gate * torch.special.erfc(-gate / math.sqrt(2)) / 2
    if activation == "gelu_tanh":
        return gate * torch.sigmoid(sigmoid_argument(gate, activation))
    return gate * torch.sigmoid(alpha * gate)


def sigmoid_argument(gate, activation, alpha=1.0):
    return math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3) if activation == "gelu_tanh" else alpha * gate


def halves(x, gate="left"):
    if gate == "interleaved":
        return x[..., 0::2], x[..., 1::2]
    return x.chunk(2, -1) if gate == "left" else x.chunk(2, -1)[::-1]


def glu(x, activation="silu", gate="left", alpha=1.0, limit=None, up_bias=0.0, row_weight=None):
    gates, up = halves(x.double(), gate)
    if limit is not None:
        gates, up = gates.clamp(max=limit), up.clamp(-limit, limit)
    result = activate(gates, activation, alpha) * (up + up_bias)
    return result if row_weight is None else result * row_weight.double()[:, None]


def assert_quantizes(side, exact, slack, dtype):
    """Each element must be the E4M3 rounding of a `dtype` value that is within `slack` of `exact`."""
    assert (side.fmt, side.layout, side.group_ends) == ("e4m3", "plain", None)
    dim = 1 if side.axis == "row" else 0
    scale = side.scales.double().repeat_interleave(32, dim).narrow(dim, 0, exact.shape[dim])
    low, high = (
        (bound.to(dtype).double() / scale).clamp(-448, 448).float().to(torch.float8_e4m3fn).double()
        for bound in (exact - slack, exact + slack)
    )
    stored = side.data.double()
    assert ((low <= stored) & (stored <= high)).all()
    assert (low == high).double().mean() > 0.98, "the bounds are too wide to show anything"
    amax = torch.nn.functional.max_pool1d(stored.abs().movedim(dim, 1), 32, ceil_mode=True)
    assert ((amax >= 224) | (amax == 0)).all(), "a scale is larger than it need be"
