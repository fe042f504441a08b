"""`gatequant convert` writes what transformers loads, and what vLLM's rules ask for."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from checkpoint_helpers import SIZES, config_of, error, load, logits, make, same_bytes, save_folder, tensors_of

import gatequant as gq
from gatequant.cli.checkpoints import encoding
from gatequant.cli.checkpoints.formats import FORMATS

WEIGHT_ERROR = {"nvfp4": 0.1, "mxfp4": 0.125, "mxfp6": 0.03, "mxfp8": 0.03, "fp8_block": 0.03}
MOE = dict(moe_intermediate_size=128, shared_expert_intermediate_size=128, num_experts=3, num_experts_per_tok=2)


def quantized_modules(path):
    return {name.removesuffix(".weight_scale") for name in tensors_of(path) if name.endswith(".weight_scale")}


def is_ignored(path, module):
    return any(re.match(text.removeprefix("re:"), module) for text in config_of(path)["quantization_config"]["ignore"])


def assert_loads_as_we_read_it(command, path, **options):
    """Also gives the model. transformers rounds scales to bfloat16 on the way, which we do not."""
    command(f"convert {path} {path}-back --to bfloat16")
    model = load(path, **options)
    theirs = model.state_dict()
    for name, ours in load(f"{path}-back", **options).state_dict().items():
        torch.testing.assert_close(theirs[name].float(), ours.float(), rtol=2**-6, atol=0, msg=name)
    return model


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_sharded_model_loads_in_transformers(command, fmt):
    original = make(tie_word_embeddings=True, attention_bias=True)
    original.save_pretrained("base", max_shard_size="50KB")
    out = command(f"convert base small --to {fmt}")
    assert f"14 weights in {fmt}" in out
    loaded = assert_loads_as_we_read_it(command, "small").state_dict()
    for name, weight in original.state_dict().items():
        if name.endswith("proj.weight"):
            assert 0.01 < error(loaded[name], weight) < WEIGHT_ERROR[fmt]
        else:
            assert torch.equal(loaded[name], weight)
    name, snr = out.splitlines()[2].split()
    assert 10 ** (-float(snr) / 20) == pytest.approx(error(loaded[name], original.state_dict()[name]), rel=0.1)
    activations = config_of("small")["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    assert (activations is not None) == (fmt in ("mxfp8", "fp8_block"))


@pytest.mark.parametrize(("fmt", "rule"), [(name, rule) for name, fmt in FORMATS.items() for rule in fmt.scale_rules])
def test_bands_give_the_bytes_of_one_call(command, monkeypatch, fmt, rule):
    monkeypatch.setattr(encoding, "BAND_VALUES", 1)
    monkeypatch.setattr(encoding, "SCAN_BYTES", 1000)
    weight = torch.randn(300, 160, generator=torch.Generator().manual_seed(0)).half()
    weight[200, 100] = -9
    save_folder("base", {"layers.0.o_proj.weight": weight})
    command(f"convert base small --to {fmt} --scale-rule {rule}")
    stored = {name.rpartition(".")[2]: tensor for name, tensor in tensors_of("small").items()}
    side = gq.mx_quant(weight, fmt=fmt, scale_rule=None if rule == "amax" else rule, square=fmt == "fp8_block").row
    assert same_bytes(stored[FORMATS[fmt].data_name], side.data)
    assert same_bytes(stored["weight_scale"], side.scales)
    if fmt == "nvfp4":
        assert same_bytes(1 / stored["weight_global_scale"], side.global_scale)


def test_fused_weights_share_a_global_scale_across_shards(command):
    make().save_pretrained("base", max_shard_size="40KB")
    command("convert base small --to nvfp4 --scale-rule amax")
    base, small = tensors_of("base"), tensors_of("small")
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        modules = [f"model.layers.1.{name}_proj" for name in group]
        largest = max(base[f"{module}.weight"].abs().max() for module in modules).float()
        assert {small[f"{module}.weight_global_scale"].item() for module in modules} == {
            (torch.tensor(2688.0) / largest).item()
        }


@pytest.mark.parametrize(
    ("dtype", "fmt"), [(torch.float16, "nvfp4"), (torch.float32, "mxfp8"), (torch.float16, "fp8_block")]
)
def test_other_dtypes_load_with_no_option(command, dtype, fmt):
    original = make(dtype=dtype)
    original.save_pretrained("base")
    assert ("dtype is now bfloat16" in command(f"convert base small --to {fmt}")) == (fmt == "mxfp8")
    assert error(logits(load("small")), logits(original)) < 0.3
    assert tensors_of("small")["lm_head.weight"].dtype == dtype


def test_finite_weights_stay_finite_in_bfloat16(command):
    save_folder("base", {"layers.0.fc.weight": torch.tensor([[torch.finfo(torch.float32).max, 1.01]])})
    command("convert base small --to bfloat16")
    assert tensors_of("small")["layers.0.fc.weight"].tolist() == [[torch.finfo(torch.bfloat16).max, 1.0078125]]


@pytest.mark.parametrize(
    ("flags", "quantized"),
    [
        ("--to nvfp4", "q k v o gate up"),
        ("--to mxfp8", "o"),
        ("--to fp8_block", "o down"),
        ("--to fp8_block --for transformers", "q k v o gate up down"),
    ],
)
def test_widths_that_no_block_divides(command, flags, quantized):
    make(hidden_size=80, head_dim=48, intermediate_size=200).save_pretrained("base")
    command(f"convert base small {flags}")
    assert {name.rpartition(".")[2] for name in quantized_modules("small")} == {f"{n}_proj" for n in quantized.split()}
    activations = config_of("small")["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    assert (activations is not None) == ("mxfp8" in flags)
    assert_loads_as_we_read_it(command, "small")


def test_a_skipped_weight_takes_its_fused_neighbours_along(command):
    make().save_pretrained("base")
    out = command("convert base small --to mxfp4 --skip layers.1.*.k_proj --skip down_proj")
    assert "model.layers.1.self_attn.q_proj.weight and 1 more: vLLM joins them" in out
    kept = quantized_modules("small")
    assert {name for name in kept if ".1." in name} == {
        f"model.layers.1.{name}_proj" for name in ("self_attn.o", "mlp.gate", "mlp.up")
    }
    assert len(kept) == 9
    assert_loads_as_we_read_it(command, "small")


@pytest.mark.parametrize(
    ("flags", "experts"),
    [("--to mxfp4", True), ("--to nvfp4", False), ("--to fp8_block", False), ("--to mxfp6 --skip experts.2", False)],
)
def test_experts_are_quantized_where_transformers_reads_them_rightly(command, flags, experts):
    make("Qwen2Moe", **MOE).save_pretrained("base")
    out = command(f"convert base small {flags}")
    kept = quantized_modules("small")
    assert sum(".experts." in name for name in kept) == (18 if experts else 0)
    assert sum(".shared_expert." in name for name in kept) == 6
    assert not any(name.endswith("gate") for name in kept)
    assert (": experts" in out) != experts
    assert_loads_as_we_read_it(command, "small")


def test_experts_for_vllm_go_layer_by_layer(command):
    make("Mixtral", num_local_experts=2).save_pretrained("base")
    command("convert base small --to nvfp4 --for vllm --skip layers.0.*.experts.1.w2")
    tensors, experts = tensors_of("small"), "model.layers.{}.block_sparse_moe.experts"
    assert {name[:-5] for name in quantized_modules("small") if ".experts." in name} == {experts.format(1)}
    # vLLM asks about these names, whatever the files call them.
    assert [is_ignored("small", f"{experts.format(layer)}.0.gate_proj") for layer in (0, 1)] == [True, False]
    assert torch.equal(*(tensors[f"{experts.format(1)}.1.{w}.weight_global_scale"] for w in ("w1", "w3")))


def test_fp8_experts_for_vllm_keep_their_quantized_activations(command):
    shapes = {"layers.0.mlp.down_proj": (128, 192), "layers.1.mlp.experts.0.w2": (128, 128)}
    shapes["layers.2.mlp.experts.0.w1"] = (192, 128)
    save_folder("base", {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()})
    command("convert base small --to fp8_block --for vllm")
    assert quantized_modules("small") == {"layers.1.mlp.experts.0.w2"}
    assert config_of("small")["quantization_config"]["config_groups"]["group_0"]["input_activations"]["dynamic"]


@pytest.mark.parametrize(
    ("model", "config", "settings", "fmt"),
    [
        ("Llama4", "Llama4Text", dict(intermediate_size=96, intermediate_size_mlp=128, num_local_experts=3), "nvfp4"),
        ("Qwen3_5Moe", "Qwen3_5MoeText", MOE | dict(layer_types=["full_attention"] * 2), "mxfp4"),
    ],
)
def test_stacked_experts_are_taken_apart(command, model, config, settings, fmt):
    config = getattr(transformers, f"{config}Config")(**SIZES | settings, head_dim=32)
    original = getattr(transformers, f"{model}ForCausalLM")(config).bfloat16().eval()
    original.save_pretrained("base", save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tensors_of("base"))
    command(f"convert base small --to {fmt}")
    assert sum(".experts." in name for name in quantized_modules("small")) == 18
    command("convert small back --to bfloat16")
    back = load("back")
    for name, weight in original.state_dict().items():
        assert torch.equal(back.state_dict()[name], weight) or error(back.state_dict()[name], weight) < 0.125
    assert error(logits(load("small")), logits(back)) < 0.1


def test_a_model_that_reads_its_layers_weights_as_it_starts(command):
    make("Falcon").save_pretrained("base")
    command("convert base small --to mxfp4")
    assert_loads_as_we_read_it(command, "small")


def test_a_vision_tower_is_left_alone_under_the_names_that_transformers_gives_it(command):
    vision = dict(model_type="clip_vision_model", hidden_size=32, intermediate_size=32, num_hidden_layers=2)
    vision |= dict(num_attention_heads=2, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=dict(model_type="llama", **SIZES))
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained("base")
    command("convert base small --to nvfp4 --skip model.layers.0.self_attn")
    assert len(quantized_modules("small")) == 10
    assert_loads_as_we_read_it(command, "small", auto="AutoModelForImageTextToText")


def test_a_model_with_no_linear_layer_is_refused(command):
    save_folder("base", {"h.0.mlp.c_fc.weight": torch.ones(32, 128)}, model_type="gpt2")
    assert "not the weight of a torch.nn.Linear" in command.refuses("convert base small --to mxfp8")
    assert not Path("small").exists()
