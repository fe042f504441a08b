"""Finds a model's layers, and decides which of them to convert. It changes nothing."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from gatequant.nn._experts import StackedExperts
from gatequant.nn._feed_forward import FusedFeedForward
from gatequant.nn._glu import Glu
from gatequant.nn._linear import Linear, ServedLinear
from gatequant.nn._probe import EXPERT_WEIGHTS, Formula, experts_formula, feed_forward_formula, has_state_beyond
from gatequant.nn._recipes import Recipe

Only: TypeAlias = Literal["mlp", "all"] | Callable[[str, nn.Module], bool]

_FEED_FORWARD = re.compile(r"mlp|feed_?forward|ffn|glu|gated|expert", re.IGNORECASE)
_ROUTER = re.compile(r"router|gating|gate$", re.IGNORECASE)
_HEAD = re.compile(r"(^|_)(head|classifier|score)$")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass
class Survey:
    linears: dict[str, nn.Linear] = field(default_factory=dict)
    gated: dict[str, tuple[nn.Module, Formula]] = field(default_factory=dict)
    """Those of known formula whose linear layers are all in `linears`."""
    experts: dict[str, tuple[nn.Module, Glu, bool]] = field(default_factory=dict)
    converted: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def base_layer(module: nn.Module) -> nn.Module:
    """What a PEFT adapter wraps."""
    inner = module._modules.get("base_layer")
    return module if inner is None else base_layer(inner)


def _layouts(linears: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], str, tuple[int, int, int]]]:
    """Each way in which these layers' widths fit a gated layer: its first layers, its last, and their sizes."""
    for *first, down in permutations(linears) if len(linears) in (2, 3) else ():
        inputs, hidden = linears[first[0]].in_features, linears[down].in_features
        wanted = (2 * hidden // len(first), inputs)
        fit = all((linears[name].out_features, linears[name].in_features) == wanted for name in first)
        if fit and first == sorted(first):
            yield tuple(first), down, (inputs, hidden, linears[down].out_features)


def _gated_layer(name: str, module: nn.Module) -> tuple[list[nn.Module], Formula | None]:
    """A gated feed-forward layer's linear layers, or none; and its formula, if that is certain."""
    linears = {key: base_layer(child) for key, child in module.named_children()}
    linears = {key: child for key, child in linears.items() if isinstance(child, nn.Linear)}
    layouts = list(_layouts(linears))
    own: Any = super(FusedFeedForward, type(module)) if isinstance(module, FusedFeedForward) else type(module)
    for layout in layouts:
        if "forward" not in vars(module) and (formula := feed_forward_formula(module, own.forward, *layout)):
            return list(linears.values()), formula
    class_name = type(module).__name__
    named_so = _FEED_FORWARD.search(f"{class_name} {name.rpartition('.')[2]}") and "Attention" not in class_name
    # Attention can have these widths too, but only square ones.
    shaped_so = any(sizes[0] != sizes[1] for *_, sizes in layouts) and not has_state_beyond(module, tuple(linears))
    return list(linears.values()) if layouts and (named_so or shaped_so) else [], None


def _holds_experts(name: str, module: nn.Module) -> bool:
    stacked = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    named_so = "expert" in f"{type(module).__name__} {name}".lower() or hasattr(module, EXPERT_WEIGHTS[0])
    return isinstance(module, StackedExperts) or (stacked and named_so)


def _heads(model: nn.Module) -> set[nn.Module]:
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    heads: set[Any] = {
        module
        for name, module in linears.items()
        if _HEAD.search(name.removesuffix(".base_layer").rpartition(".")[2])
        or id(module._parameters.get("weight")) in tables
    }
    getters: list[Any] = [getattr(module, "get_output_embeddings", None) for module in model.modules()]
    heads |= {base_layer(head) for get in getters if get and isinstance(head := get(), nn.Module)}
    if not any(getters) and not heads and len(linears) > 1 and "." not in (last := list(linears)[-1]):
        heads.add(linears[last])  # a model of the user's own ends in its head
    return heads


def _is_router(name: str, parent: nn.Module) -> bool:
    beside_experts = any("expert" in key for key, _ in parent.named_children())
    return beside_experts or "router" in name.lower() or bool(_ROUTER.search(type(parent).__name__))


def _obstacle(module: nn.Module, weights: list[Tensor], recipe: Recipe, transposed: bool = False) -> str | None:
    if "forward" in vars(module):
        return "its forward method was replaced, as by a device map"
    for weight in weights:
        if weight.dtype not in _DTYPES or type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__} of {weight.dtype}, not a plain 16 or 32-bit parameter"
        if recipe.mode == "serve" and weight.is_meta:
            return "its weight has no values yet"
        try:
            recipe.check_widths(*(weight.mT if transposed else weight).shape[-2:])
        except ValueError as error:
            return f"its weight is {list(weight.shape)}, which {recipe.fmt} cannot pack ({error})"
    return None


def _linear_obstacle(module: nn.Module, recipe: Recipe) -> str | None:
    if type(module) is ServedLinear:
        return "it is served already"
    if type(module) not in (nn.Linear, Linear):
        return f"it is a {type(module).__name__}, which may compute something else"
    return _obstacle(module, [module.weight], recipe)  # type: ignore[list-item]


def _add_experts(found: Survey, name: str, module: nn.Module, recipe: Recipe) -> None:
    if isinstance(module, StackedExperts):
        if module.recipe.mode == "serve":
            found.skipped[name] = "it is served already"
            return
        formula: tuple[Glu, bool] | None = module.glu, module.stores_transposes
    else:
        formula = experts_formula(module)
    weights: list[Any] = [getattr(module, key) for key in EXPERT_WEIGHTS] if formula else []
    obstacle = _obstacle(module, weights, recipe, formula[1]) if formula else None
    if formula is None or obstacle:  # they are most of a model's weights, so to skip them would mislead
        raise ValueError(
            f"{name or 'the model'} ({type(module).__name__}) holds stacked experts that cannot be converted: "
            f"{obstacle or 'their formula is not a known one'}. To leave them out, pass a function as `only`"
        )
    found.experts[name] = (module, *formula)
    found.converted[name] = f"stacked experts, {_describe(formula[0])}"


def _describe(glu: Glu) -> str:
    changed = [f"{key}={value}" for key, value in glu.keywords().items() if value != getattr(Glu, key)]
    return ", ".join([glu.activation, *(text for text in changed if not text.startswith("activation"))])


def survey(model: nn.Module, recipe: Recipe, only: Only) -> Survey:
    if not callable(only) and only not in ("mlp", "all"):
        raise ValueError(f'only is {only!r}, but must be "mlp", "all", or a function of a name and a module')
    modules = dict(model.named_modules())
    names = {module: name for name, module in modules.items()}
    found, heads, settled = Survey(), _heads(model) if only == "all" else set(), set[nn.Module]()

    def add(layer: Any) -> bool:
        if obstacle := _linear_obstacle(layer, recipe):
            found.skipped[names[layer]] = obstacle
        else:
            found.linears[names[layer]] = layer
        return not obstacle

    for name, module in modules.items():
        if module in settled:
            continue
        if (inner := base_layer(module)) is not module:
            settled |= set(module.modules()) - set(inner.modules())  # adapters keep their precision
        elif _holds_experts(name, module):
            if not callable(only) or only(name, module):
                _add_experts(found, name, module, recipe)
        elif isinstance(module, nn.Linear):
            parent = modules[name.replace(".base_layer", "").rpartition(".")[0]]
            if only == "all" and (module in heads or _is_router(name, parent)):
                found.skipped[name] = "the output head" if module in heads else "a router"
            elif (only(name, module) if callable(only) else only == "all") and add(module):
                found.converted[name] = "linear"
        else:
            layers, formula = _gated_layer(name, module)
            settled.update(layers)
            chosen = layers
            if layers and callable(only):  # an answer about a linear layer counts before one about the whole
                chosen = [layer for layer in layers if only(names[layer], layer)]
                chosen = chosen or (layers if only(name, module) else [])
            added = [layer for layer in chosen if add(layer)]
            if formula and added == layers:
                found.gated[name] = module, formula
                found.converted[name] = f"gated, {_describe(formula.glu)}"
            else:
                note = "linear" if formula else "linear, in a gated layer whose formula is not a known one"
                found.converted |= {names[layer]: note for layer in added}
    return found
