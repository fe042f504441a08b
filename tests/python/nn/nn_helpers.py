"""Tiny random models, and measures of error."""

import copy
from functools import cache

import torch
import transformers
from torch import nn

import gatequant as gq

IDS = torch.arange(42).view(2, 21)
FORMATS = ["mxfp8", "fp8_block", "mxfp6", "nvfp4", "mxfp4"]
WORST = {"int8": 0.04, "fp8": 0.1, "mxfp8": 0.1, "fp8_block": 0.1, "mxfp6": 0.12, "nvfp4": 0.35, "mxfp4": 0.45}

_SIZES = dict(vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=1, pad_token_id=None)
_SIZES |= dict(num_attention_heads=2, num_key_value_heads=2, bos_token_id=None, eos_token_id=None)
# With every expert chosen, quantization cannot change a token's route.
_SETTINGS = {
    "Llama": dict(mlp_bias=True),
    "Gemma": dict(head_dim=32),
    "Mixtral": dict(num_local_experts=3, num_experts_per_tok=3),
    "Qwen2Moe": dict(
        num_experts=3, num_experts_per_tok=3, moe_intermediate_size=40, shared_expert_intermediate_size=72
    ),
    "GptOss": dict(num_local_experts=3, num_experts_per_tok=3, head_dim=32, swiglu_limit=1.5),
}


@cache
def _family(name):
    torch.manual_seed(0)
    if name == "T5":
        sizes = dict(vocab_size=64, d_model=64, d_ff=96, d_kv=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(transformers.T5Config(feed_forward_proj="gated-gelu", **sizes))
    config = getattr(transformers, f"{name}Config")(**_SIZES | _SETTINGS.get(name, {}), initializer_range=0.1)
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    return model


def family(name):
    return copy.deepcopy(_family(name)).eval()


def convert(model, fmt, **options):
    return gq.nn.convert(copy.deepcopy(model), fmt, **{"verbose": False} | options)


def error(ours, wanted):
    return float(((ours.double() - wanted.double()).norm() / wanted.double().norm()).detach())


def gradients(model, ids=IDS):
    model.zero_grad()
    model(ids, labels=ids).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def result_and_gradients(layer, *inputs, call=None):
    """For each floating input and each parameter, under a fixed gradient and fixed seeds."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    torch.manual_seed(1)
    y = (call or layer)(*inputs)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    return [y.detach(), *torch.autograd.grad(y, [*(x for x in inputs if x.requires_grad), *layer.parameters()], grad)]


class Gated(nn.Module):
    """A user's own layer, whose names say nothing."""

    def __init__(self, formula=None, features=64, hidden=96, bias=True):
        super().__init__()
        self.c, self.b, self.a = (nn.Linear(*shape, bias) for shape in [(hidden, features), *[(features, hidden)] * 2])
        self.formula = formula

    def forward(self, x):
        if self.formula is None:
            return self.c(nn.functional.silu(self.b(x)) * self.a(x))
        return self.formula(self, x)


def routes(tokens, experts=4):
    """Two experts for each token, and their weights. Expert 1 gets no token."""
    generator = torch.Generator().manual_seed(3)
    scores = torch.rand(tokens, experts, generator=generator)
    scores[:, 1] = -1
    shares, chosen = scores.topk(2)
    return chosen, shares
