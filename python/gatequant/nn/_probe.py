"""Learns what a module computes by running its own forward method on made-up numbers.

Names and attributes can mislead, and values cannot. The module itself is never run or changed.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gatequant.nn._glu import Glu, recognize

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
EXPERT_BIASES = ("gate_up_proj_bias", "down_proj_bias")


@dataclass(frozen=True)
class Formula:
    """down(glu(first products)). `first` names the gate and up layers, or the one that joins them."""

    first: tuple[str, ...]
    down: str
    glu: Glu
    parts: dict[str, type]
    """The classes of the module's children, for which the formula holds."""
    holds_in_training: bool = True
    """False where there is dropout, say."""


class _Mismatch(Exception):
    pass


class _Spy(nn.Module):
    """Stands for a linear layer: notes its inputs, and gives the answer that it was handed."""

    def __init__(self, answer: Tensor) -> None:
        super().__init__()
        self.answer, self.weight = answer, answer.new_empty(0)  # T5 looks at its weight's dtype
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x.clone())
        return self.answer.clone()


def _stand_in(module: nn.Module, training: bool, replacements: dict[str, Any]) -> Any:
    """A module of the same class and settings, with no hooks, and with some parts replaced."""
    clone = object.__new__(type(module))
    nn.Module.__init__(clone)
    clone.__dict__.update({**module.__dict__, **clone.__dict__, "training": training})
    for name, child in module._modules.items():
        clone._modules[name] = None if child is None or name in replacements else _stand_in(child, training, {})
    for name, part in replacements.items():
        setattr(clone, name, part)
    return clone


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        yield


def _attempt(probe: Callable[[], Glu | None]) -> Glu | None:
    """A forward method that fails on the probe, or draws random numbers, is not a known formula."""
    with _apart_from_the_caller():
        state = torch.get_rng_state()
        try:
            glu = probe()
        except Exception:
            return None
        return glu if torch.equal(state, torch.get_rng_state()) else None


def has_state_beyond(module: nn.Module, known: tuple[str, ...]) -> bool:
    return any(name.split(".")[0] not in known for name, _ in (*module.named_parameters(), *module.named_buffers()))


def feed_forward_formula(
    module: nn.Module, forward: Callable[..., Tensor], first: tuple[str, ...], down: str, sizes: tuple[int, ...]
) -> Formula | None:
    """`sizes` holds the widths of the input, the hidden values and the output."""
    if has_state_beyond(module, (*first, down)):
        return None
    generator = torch.Generator().manual_seed(0)

    def hidden_of(gate_up: Tensor, training: bool) -> Tensor:
        gate_up = gate_up.unflatten(0, (2, -1))
        x, y = (_wide_values((*gate_up.shape[:2], width), generator) for width in (sizes[0], sizes[2]))
        spies = dict(zip((*first, down), map(_Spy, (*gate_up.chunk(len(first), dim=-1), y)), strict=True))
        result = forward(_stand_in(module, training, spies), x.clone())
        *seen, (hidden,) = (spy.inputs for spy in spies.values())
        if not (torch.equal(result, y) and all(len(inputs) == 1 and torch.equal(inputs[0], x) for inputs in seen)):
            raise _Mismatch
        return hidden.flatten(0, 1)

    if len(inspect.signature(forward).parameters) != 2:  # the probe cannot try other arguments
        return None
    glu = _attempt(lambda: recognize(lambda x: hidden_of(x, False), sizes[1]))
    if glu is None or (len(first) == 2 and glu.gate == "interleaved"):
        return None
    in_training = _attempt(lambda: recognize(lambda x: hidden_of(x, True), sizes[1])) == glu
    if len(first) == 2 and glu.gate == "right":
        first, glu = first[::-1], replace(glu, gate="left")
    parts = {name: nn.Linear if name in (*first, down) else type(child) for name, child in module._modules.items()}
    return Formula(first, down, glu, parts, in_training)


def _wide_values(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Some are large enough to meet any clamp."""
    return torch.randn(shape, generator=generator).double() ** 15


def _all_to_the_first(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_zeros(len(x), 1, dtype=torch.int64), x.new_ones(len(x), 1)


def experts_formula(module: nn.Module) -> tuple[Glu, bool] | None:
    """The activation of stacked experts, and whether their weights are stored as [E, I, O]."""
    parameters, forward = dict(module.named_parameters()), type(module).forward
    if has_state_beyond(module, EXPERT_WEIGHTS + EXPERT_BIASES) or not set(EXPERT_WEIGHTS) <= set(parameters):
        return None
    gate_up, down = (parameters[name] for name in EXPERT_WEIGHTS)
    if gate_up.ndim != 3 or down.ndim != 3 or len(inspect.signature(forward).parameters) != 4:
        return None
    count, rows, cols = down.shape
    transposed = gate_up.shape == (count, cols, 2 * rows)
    if not transposed and gate_up.shape != (count, 2 * cols, rows):
        return None
    # transformers wraps the method in a choice of kernels, which take no float64.
    plain: Callable[..., Tensor] = inspect.unwrap(forward)
    width, generator = 8, torch.Generator().manual_seed(0)

    def run(parts: list[Tensor], training: bool, *arguments: Tensor) -> Tensor:
        weights = [part.mT if transposed else part for part in parts[:2]]
        named = zip(EXPERT_WEIGHTS + EXPERT_BIASES, weights + parts[2:], strict=True)
        replacements = {name: nn.Parameter(part) for name, part in named if name in parameters}
        return plain(_stand_in(module, training, replacements), *(argument.clone() for argument in arguments))

    def probe() -> Glu | None:
        # With identity matrices for weights, an expert is its activation.
        eye = torch.eye(2 * width, dtype=torch.float64).repeat(count, 1, 1)
        identity = [eye, eye[..., :width], 0 * eye[:, 0], 0 * eye[:, 0]]
        glu = recognize(lambda x: run(identity, False, x, *_all_to_the_first(x))[:, :width], width)
        if glu is None:
            return None
        # Random weights and routes then show where the biases and the router's weights come in.
        w_in, w_out, b_in, b_out, x, shares = (
            torch.randn(shape, dtype=torch.float64, generator=generator)
            for shape in (*(part.shape for part in identity), (count, 2 * width), (count, 2))
        )
        b_in, b_out = (bias * (name in parameters) for bias, name in zip((b_in, b_out), EXPERT_BIASES, strict=True))
        chosen = torch.stack([torch.arange(count), torch.arange(count).roll(1)], dim=1)
        hidden = glu(torch.einsum("tkoi,ti->tko", w_in[chosen], x) + b_in[chosen])
        wanted = torch.einsum(
            "tk,tko->to", shares, torch.einsum("tkoi,tki->tko", w_out[chosen], hidden) + b_out[chosen]
        )
        results = (run([w_in, w_out, b_in, b_out], training, x, chosen, shares) for training in (False, True))
        return glu if all((result - wanted).norm() < 1e-5 * wanted.norm() for result in results) else None

    glu = _attempt(probe)
    return None if glu is None else (glu, transposed)
