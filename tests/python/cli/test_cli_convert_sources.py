"""`gatequant convert` reads quantized folders that it did not write."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from checkpoint_helpers import config_of, error, load, make, same_bytes, save_folder, tensors_of
from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter

from gatequant.cli.checkpoints.formats import FORMATS

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DEEPSEEK = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
LAYER = "model.layers.0.mlp.down_proj"


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def unpacked(data):
    return E2M1[torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).long()]


def e4m3(*shape):
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def deepseek_weight(rows, cols):
    data, scales = e4m3(rows, cols), torch.rand(-(-rows // 128), -(-cols // 128)) * 1e-3
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
    return {"weight": data, "weight_scale_inv": scales}, data.float() * spread


def modelopt_weight(rows, cols):
    data, scales = random_bytes(rows, cols // 2), random_bytes(rows, cols // 16, high=127).view(torch.float8_e4m3fn)
    parts = dict(weight=data, weight_scale=scales, weight_scale_2=torch.tensor(3.3e-5), input_scale=torch.tensor(0.1))
    return parts, unpacked(data) * scales.float().repeat_interleave(16, 1) * parts["weight_scale_2"]


def named(parts, module=LAYER):
    return {f"{module}.{name}": tensor for name, tensor in parts.items()}


def requantize(model, weight_of, said):
    """Saves the model as "source", with random quantized weights. Returns their values."""
    model.save_pretrained("dense")
    tensors, values = tensors_of("dense"), {}
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        parts, values[name] = weight_of(*tensors[name].shape)
        tensors |= named(parts, name.removesuffix(".weight"))
    save_folder("source", tensors, **config_of("dense"), **said)
    return values


def assert_decodes_to(command, values):
    out = command("convert source back --to bfloat16")
    back = tensors_of("back")
    for name, wanted in values.items():
        assert torch.equal(back[name], wanted.bfloat16()), name
    assert "quantization_config" not in config_of("back")
    return out


def assert_same_weights(theirs, ours, **tolerance):
    assert theirs.state_dict().keys() == ours.state_dict().keys()
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), **{"rtol": 0, "atol": 0} | tolerance)


def test_deepseek(command):
    sizes = dict(q_lora_rank=128, kv_lora_rank=128, qk_rope_head_dim=128, qk_nope_head_dim=32, v_head_dim=32)
    sizes |= dict(moe_intermediate_size=128, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
    model = make("DeepseekV3", first_k_dense_replace=1, **sizes)
    values = requantize(model, deepseek_weight, {"quantization_config": DEEPSEEK})
    assert_decodes_to(command, values)
    theirs = load("source", quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert_same_weights(theirs, load("back"))
    command("convert source same --to fp8_block --for vllm")
    source, same = tensors_of("source"), tensors_of("same")
    for name in values:
        assert same_bytes(same[name], source[name]), name
        assert same_bytes(same[f"{name}_scale"], source[f"{name}_scale_inv"])


def test_gpt_oss(command):
    model = make("GptOss", head_dim=32, num_local_experts=3, num_experts_per_tok=2, intermediate_size=160)
    model.save_pretrained("dense")
    tensors, values = tensors_of("dense"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, cols, rows = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = random_bytes(experts, rows, cols // 32, 16)
        scales = tensors[f"{name}_scales"] = random_bytes(experts, rows, cols // 32, low=117, high=122)
        values[name] = (unpacked(blocks) * 2.0 ** (scales[..., None] - 127.0)).flatten(-2).mT
    said = dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    save_folder("source", tensors, **config_of("dense"), quantization_config=said)
    assert len(values) == 4
    assert_decodes_to(command, values)
    assert_same_weights(load("source", quantization_config=transformers.Mxfp4Config(dequantize=True)), load("back"))
    assert "experts stacked in one tensor" in command("convert source small --to nvfp4")
    loaded = load("small").state_dict()
    assert all(torch.equal(loaded[name], wanted.bfloat16()) for name, wanted in values.items())


@pytest.mark.parametrize("in_config", [True, False])
def test_modelopt(command, in_config):
    said = dict(quant_algo="NVFP4", kv_cache_quant_algo=None, group_size=16, exclude_modules=["lm_head"])
    config = {"quantization_config": said | {"quant_method": "modelopt"}} if in_config else {}
    values = requantize(make(), modelopt_weight, config)
    Path("source/hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": said}))
    assert "input_scale and 13 more" in assert_decodes_to(command, values)
    assert not Path("back/hf_quant_config.json").exists()
    # transformers has no loader for these. It can read the same codes, as compressed-tensors renames them.
    command("convert source same --to nvfp4")
    renamed = ModelOptNvfp4Converter(targets=["re:.*_proj$"]).process(tensors_of("source"))
    for name, tensor in tensors_of("same").items():
        assert same_bytes(tensor, renamed[name]), name
    loaded = load("same").state_dict()
    assert max(error(loaded[name], wanted) for name, wanted in values.items()) < 2**-7


def test_fused_weights_with_different_global_scales_are_quantized_again(command):
    torch.manual_seed(0)
    (gate, gate_values), (up, up_values) = modelopt_weight(32, 64), modelopt_weight(32, 64)
    up["weight_scale_2"] *= 3
    tensors = named(gate, "layers.0.gate_proj") | named(up, "layers.0.up_proj")
    save_folder("source", tensors, quantization_config=dict(quant_method="modelopt", quant_algo="NVFP4"))
    command("convert source small --to nvfp4")
    command("convert small back --to bfloat16")
    small, back = tensors_of("small"), tensors_of("back")
    assert small["layers.0.gate_proj.weight_global_scale"] == small["layers.0.up_proj.weight_global_scale"]
    assert error(back["layers.0.gate_proj.weight"], gate_values) < 0.05
    assert error(back["layers.0.up_proj.weight"], 3 * up_values) < 0.05


@pytest.mark.parametrize("grid", [(), (1,), (200, 1)])
def test_fp8_with_a_scale_for_the_tensor_or_each_row(command, grid):
    data, scales = e4m3(200, 300), torch.rand(grid).bfloat16()
    said = dict(quant_method="compressed-tensors", config_groups={"g": {"weights": dict(type="float", num_bits=8)}})
    save_folder("source", named({"weight": data, "weight_scale": scales}), quantization_config=said)
    assert_decodes_to(command, {f"{LAYER}.weight": data.float() * scales.float()})
    command("convert source small --to fp8_block")
    assert tensors_of("small")[f"{LAYER}.weight_scale"].shape == (2, 3)


def test_every_format_goes_to_every_other(command):
    torch.manual_seed(0)
    parts, values = deepseek_weight(200, 160)
    save_folder("source", named(parts), quantization_config=DEEPSEEK)
    assert_decodes_to(command, {f"{LAYER}.weight": values})
    for first in FORMATS:
        command(f"convert source {first} --to {first}")
        for second in FORMATS:
            path = f"{first}-{second}"
            command(f"convert {first} {path} --to {second}")
            command(f"convert {path} {path}-back --to bfloat16")
            assert error(tensors_of(f"{path}-back")[f"{LAYER}.weight"], values) < (0.2 if "fp4" in path else 0.05)
        assert Path(first, "model.safetensors").read_bytes() == Path(f"{first}-{first}/model.safetensors").read_bytes()


def tensors_with(group):
    return dict(quant_method="compressed-tensors", config_groups={"g": {"weights": group}})


@pytest.mark.parametrize(
    ("change", "said", "cause"),
    [
        ({}, {"quant_method": "gptq"}, "unknown quantization, gptq"),
        ({}, "fp8", "malformed"),
        ({}, None, "is of an unknown quantization"),
        ({}, DEEPSEEK | {"weight_block_size": [100, 100]}, "blocks of [100, 100]"),
        ({}, dict(quant_method="modelopt", quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        ({}, tensors_with(dict(type="int", num_bits=4)), "'int'"),
        ({}, tensors_with(dict(type="float")) | {"transform_config": {"config_groups": {}}}, "rotated"),
        ({"pre_quant_scale": torch.ones(160)}, DEEPSEEK, "down_proj.pre_quant_scale is unknown"),
        ({"weight_scale_inv": torch.ones(3, 2)}, DEEPSEEK, "no scales of a known quantization"),
        ({"weight": torch.ones(200, 160)}, DEEPSEEK, "weight_scale_inv F32 [2, 2] is of an unknown"),
        ({"weight_scale_inv": torch.full((2, 2), torch.nan)}, DEEPSEEK, "down_proj.weight holds a NaN"),
    ],
)
@pytest.mark.parametrize("fmt", ["bfloat16", "fp8_block"])
def test_what_cannot_be_read_rightly_is_refused(command, change, said, cause, fmt):
    save_folder("source", named(deepseek_weight(200, 160)[0] | change), quantization_config=said)
    assert cause in command.refuses(f"convert source small --to {fmt}")
