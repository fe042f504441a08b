"""Checkpoint folders that gatequant did not write, and transformers' view of any folder."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

IDS = torch.arange(24).view(2, 12)
SIZES = dict(vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=4, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def save_folder(path, tensors, **config):
    Path(path).mkdir(exist_ok=True)
    Path(path, "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, f"{path}/model.safetensors")


def tensors_of(path):
    shards = sorted(Path(path).glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def config_of(path):
    return json.loads(Path(path, "config.json").read_text())


def make(family="Llama", dtype=torch.bfloat16, **settings):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    return getattr(transformers, f"{family}ForCausalLM")(config).to(dtype).eval()


def load(path, auto="AutoModelForCausalLM", **options):
    """A model that found every weight it looked for, with those weights unpacked by a first pass."""
    import transformers

    model, notes = getattr(transformers, auto).from_pretrained(path, output_loading_info=True, **options)
    assert not any(notes.values()), notes
    logits(model)
    return model


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def error(ours, wanted):
    return float((ours.detach().double() - wanted.double()).norm() / wanted.double().norm())


def same_bytes(one, other):
    return torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))
