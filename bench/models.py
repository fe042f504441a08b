"""Times converted layers and models on the CPU, beside bfloat16 and torchao. docs/models.md has the figures."""

import argparse
import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timing import Call, race
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

import gatequant as gq

logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # importing torchao logs deprecations there


def converted(module: nn.Module, fmt: str, **options: Any) -> Any:
    return gq.nn.convert(copy.deepcopy(module), fmt, verbose=False, **options)


def torchao_mxfp8(mlp: nn.Module) -> nn.Module:
    from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
    from torchao.quantization.quantize_.common import KernelPreference

    mlp = copy.deepcopy(mlp)
    for name, layer in list(mlp.named_children()):
        if isinstance(layer, nn.Linear):
            theirs = MXFP8Linear(
                layer.in_features, layer.out_features, False, kernel_preference=KernelPreference.EMULATED
            )
            theirs.weight = layer.weight
            setattr(mlp, name, theirs)
    return mlp


def torchao_int8(module: nn.Module) -> nn.Module:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(module := copy.deepcopy(module), Int8DynamicActivationInt8WeightConfig())
    return module


def show(title: str, calls: dict[str, Call], rounds: int) -> None:
    """Milliseconds, and their ratio to the first call's."""
    times = race(calls, budget=0.1, rounds=rounds)
    print(title)
    for name, seconds in times.items():
        print(f"  {name:28}{seconds * 1e3:10.2f} ms{seconds / next(iter(times.values())):8.2f}x", flush=True)


def forward_and_backward(layer: Callable[[Tensor], Tensor], inputs: list[Tensor], grad: Tensor) -> object:
    return torch.autograd.grad(layer(inputs[0]), inputs, grad)


def time_training(args: argparse.Namespace) -> None:
    config = LlamaConfig(hidden_size=args.features, intermediate_size=args.hidden, num_attention_heads=1)
    mlp = LlamaMLP(config).bfloat16()
    layers: dict[str, Any] = {"bfloat16": mlp}
    for mode in ("train", "qat"):
        layers |= {f"{fmt}, {mode}": converted(mlp, fmt, mode=mode) for fmt in ("mxfp8", "fp8_block", "nvfp4")}
    for tokens in args.tokens:
        contenders = dict(layers)
        if tokens % 32 == 0:  # torchao takes only whole blocks
            contenders["torchao mxfp8"] = torchao_mxfp8(mlp)
            contenders["torchao mxfp8, compiled"] = torch.compile(torchao_mxfp8(mlp), dynamic=False)
        x, grad = torch.randn(2, tokens, args.features, dtype=torch.bfloat16).unbind()
        x.requires_grad_()
        calls: dict[str, Call] = {}
        for name, layer in contenders.items():
            call = partial(forward_and_backward, layer, [x, *layer.parameters()], grad)
            try:
                call()
                calls[name] = call
            except torch._dynamo.exc.TorchDynamoException as error:
                print(f"{name} fails: {str(error).splitlines()[0]}")
        show(f"forward and backward, {tokens} x {args.features} x {args.hidden}", calls, args.rounds)


def each_in_turn(layers: list[Any], x: Tensor) -> None:
    for layer in layers:
        layer(x)


def decoder(model: Any, prompt: Tensor) -> Call:
    """One more token after the prompt."""
    cache = DynamicCache()
    model(prompt, cache=cache, logits_to_keep=1)

    def step() -> None:
        model(prompt[:, :1], cache=cache)
        cache.crop(-1)

    return step


@torch.no_grad()
def time_serving(args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    ids = torch.randint(model.config.vocab_size, (1, 512))
    models = {"bfloat16": model}
    for only in ("mlp", "all"):
        models[f"int8, only={only}"] = converted(model, "int8", mode="serve", only=only, calibration=ids[:, :64])
    plain, ours = ([layer.mlp for layer in models[name].model.layers] for name in ("bfloat16", "int8, only=mlp"))
    theirs = [torchao_int8(mlp) for mlp in plain]
    stacks: dict[str, Any] = {"bfloat16": plain, "int8": ours, "torchao int8": theirs}
    stacks["torchao int8, compiled"] = [torch.compile(mlp, dynamic=False) for mlp in theirs]
    for tokens in args.tokens:
        x = torch.randn(1, tokens, model.config.hidden_size, dtype=torch.bfloat16)
        calls: dict[str, Call] = {name: partial(each_in_turn, layers, x) for name, layers in stacks.items()}
        show(f"{len(plain)} feed-forward layers, {tokens} tokens", calls, args.rounds)
    prefills: dict[str, Call] = {name: partial(one, ids, logits_to_keep=1) for name, one in models.items()}
    show("prefill, 512 tokens", prefills, args.rounds)
    show("decoding, after 128 tokens", {name: decoder(one, ids[:, :128]) for name, one in models.items()}, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)
    train, serve = jobs.add_parser("train"), jobs.add_parser("serve")
    train.add_argument("--features", type=int, default=576, help="default: %(default)s")
    train.add_argument("--hidden", type=int, default=1536, help="default: %(default)s")
    serve.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    for job, run, tokens in ((train, time_training, [1, 64, 512, 4096]), (serve, time_serving, [1, 512])):
        job.add_argument("--tokens", type=int, nargs="+", default=tokens, help="default: %(default)s")
        job.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
        job.set_defaults(run=run)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"gatequant {gq.__version__}, {gq.cpu_isa()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    args.run(args)


if __name__ == "__main__":
    main()
