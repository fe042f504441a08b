"""Converted models among torch's other tools."""

import copy
import gc
import io
import os
import subprocess
import sys
import weakref

import pytest
import torch
from nn_helpers import IDS, Gated, convert, error, family, gradients, result_and_gradients, routes
from torch.utils.checkpoint import checkpoint

import gatequant as gq

MODES = [("nvfp4", "qat"), ("nvfp4", "train"), ("nvfp4", "serve"), ("fp8_block", "serve"), ("int8", "serve")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize(("fmt", "mode"), MODES)
@torch.no_grad()
def test_copies_saves_and_moves(fmt, mode):
    original = family("Qwen2Moe")
    options = {"mode": mode, "only": "all", "calibration": IDS if fmt == "int8" else None}
    model = convert(original, fmt, **options)
    wanted = model(IDS).logits
    for weight in original.parameters():
        weight.normal_()
    loaded = convert(original, fmt, **options)
    for value, safely in ((model.state_dict(), True), (model, False)):
        torch.save(value, file := io.BytesIO())
        value = torch.load(io.BytesIO(file.getvalue()), weights_only=safely)
        if safely:
            loaded.load_state_dict(value)
    for other in (loaded, value, copy.deepcopy(model), copy.deepcopy(model).double().float().cpu()):
        assert torch.equal(other(IDS).logits, wanted)
    assert error(model.bfloat16()(IDS).logits, wanted) < 0.5


@pytest.mark.parametrize("mode", ["qat", "train"])
def test_an_earlier_optimizer_trains_and_the_plain_model_loads_the_result(mode, tmp_path):
    model = family("Qwen2Moe")
    optimizer, first = torch.optim.AdamW(model.parameters(), 1e-2), model(IDS, labels=IDS).loss
    gq.nn.convert(model, "nvfp4", mode=mode, only="all")
    for _ in range(8):
        gradients(model)
        optimizer.step()
    model.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path)(IDS, labels=IDS).loss < first / 2


@pytest.mark.parametrize("fmt", ["int8", "nvfp4"])
def test_serving_frees_the_weights(fmt):
    model = family("Qwen2Moe")
    weights = [weakref.ref(weight) for name, weight in model.named_parameters() if "_proj" in name and weight.ndim > 1]
    gq.nn.convert(model, fmt, mode="serve", only="all")
    gc.collect()
    assert [weight() for weight in weights] == [None] * 9


@pytest.mark.parametrize(("fmt", "mode"), [("mxfp8", "qat"), ("mxfp8", "train"), ("mxfp8", "serve"), ("int8", "serve")])
def test_autocast(fmt, mode):
    model = family("Qwen2Moe")
    converted = convert(model, fmt, mode=mode, only="all")
    with torch.autocast("cpu", torch.bfloat16):
        assert converted.model.layers[0].mlp.shared_expert(torch.randn(3, 64)).dtype == torch.bfloat16
        output = converted(IDS, labels=IDS)
    assert error(output.logits, model(IDS).logits) < 0.15
    if mode != "serve":
        output.loss.backward()
        name = "model.layers.0.mlp.experts.down_proj"
        assert converted.get_parameter(name).grad.dtype == torch.float32
        assert error(converted.get_parameter(name).grad, gradients(model)[name]) < 0.2


class Block(torch.nn.Module):
    """One layer of each kind."""

    def __init__(self):
        super().__init__()
        self.linear, self.mlp = torch.nn.Linear(64, 64), Gated()
        self.experts = family("GptOss").model.layers[0].mlp.experts

    def forward(self, x, chosen, shares):
        return self.linear(x) + self.mlp(x) + self.experts(x, chosen, shares)


def assert_compiled_is_eager(compiled, layer, mode, *inputs):
    if mode == "serve":
        with torch.no_grad():
            assert error(compiled(*inputs), layer(*inputs)) < 1e-3
    else:
        ours, wanted = (result_and_gradients(layer, *inputs, call=call) for call in (compiled, layer))
        assert max(map(error, ours, wanted)) < 1e-3


@pytest.mark.parametrize(("fmt", "mode"), [("nvfp4", "qat"), ("nvfp4", "train"), ("nvfp4", "serve"), ("int8", "serve")])
def test_one_graph_takes_any_number_of_tokens(fmt, mode):
    block = convert(Block(), fmt, mode=mode, only=lambda *_: True)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((40, "default"), (71, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_compiled_is_eager(compiled, block, mode, torch.randn(tokens, 64), *routes(tokens, 3))


@pytest.mark.parametrize(("fmt", "mode"), [("mxfp8", "train"), ("int8", "serve")])
def test_inductor(fmt, mode):
    layer = convert(Gated(bias=False), fmt, mode=mode, calibration=torch.randn(9, 64) if fmt == "int8" else None)
    assert_compiled_is_eager(torch.compile(layer, fullgraph=True), layer, mode, torch.randn(40, 64))


def test_checkpointing_frees_what_was_saved(monkeypatch):
    block, inputs = convert(Block(), "nvfp4", mode="train", only=lambda *_: True), (torch.randn(40, 64), *routes(40, 3))
    wanted, arrays = result_and_gradients(block, *inputs), []

    def watched(call):
        def run(x, **options):
            pair = call(x, **options)
            arrays.extend(weakref.ref(array.untyped_storage()) for array in (pair.col.data, pair.col.scales))
            return pair

        return run

    def checkpointed(*inputs):
        y = checkpoint(block, *inputs, use_reentrant=False)
        assert [array() for array in arrays] == [None] * 10
        return y

    monkeypatch.setattr(gq, "mx_quant", watched(gq.mx_quant))
    monkeypatch.setattr(gq, "glu_mx_quant", watched(gq.glu_mx_quant))
    torch.testing.assert_close(result_and_gradients(block, *inputs, call=checkpointed), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("adapters_first", [True, False])
@pytest.mark.parametrize("mode", ["qat", "train"])
def test_lora(mode, adapters_first):
    import peft

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "gate_proj", "down_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, options = adapt(family("Llama")), {"fmt": "mxfp8", "mode": mode, "only": "all"}
    model = convert(plain, **options) if adapters_first else adapt(convert(family("Llama"), **options))
    names = [name for name, module in model.named_modules() if isinstance(module, gq.nn.Linear)]
    assert (len(names), [name for name in names if "lora" in name]) == (7, [])
    ours, wanted = gradients(model), gradients(plain)
    assert 0.01 < max(error(ours[name], wanted[name]) for name in wanted) < 0.25
    assert error(model.merge_and_unload()(IDS).logits, plain(IDS).logits) < 0.15


@pytest.mark.parametrize(("fmt", "mode"), [("nvfp4", "qat"), ("mxfp8", "train"), ("int8", "serve")])
@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_generate(name, fmt, mode):
    model = convert(family(name), fmt, mode=mode)
    with_cache, without = (model.generate(IDS[:1], max_new_tokens=4, use_cache=cache) for cache in (True, False))
    assert with_cache.shape == (1, 25)
    assert torch.equal(with_cache, without)


def run_rank(rank, store):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for fmt, mode, worst in (("nvfp4", "qat", 1e-4), ("mxfp8", "train", 0.06), ("nvfp4", "train", 0.6)):
        model = convert(family("Qwen2Moe"), fmt, mode=mode, only="all")
        wanted = gradients(copy.deepcopy(model))
        block = model.model.layers[0]
        for module in (block.mlp.experts, block.mlp.shared_expert, block, model):
            fully_shard(module, mesh=mesh)
        for name, grad in gradients(model, IDS[rank, None]).items():
            assert error(grad.full_tensor(), wanted[name]) < worst, (fmt, mode, name)
    torch.distributed.destroy_process_group()


def test_fsdp2_on_two_ranks(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [subprocess.Popen([sys.executable, __file__, rank, tmp_path / "store"], env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
