"""The Python examples, at tiny sizes and on tiny random models: nothing is downloaded."""

import copy
import re
import weakref

import demo
import measure
import mxfp8_experts
import pytest
import real_activations
import torch
import train_moe
import w8a8
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, T5Config, T5Model

import gatequant as gq

ENDS = torch.tensor([0, 45, 45, 46, 200], dtype=torch.int32)


@pytest.fixture(autouse=True)
def _seeded_and_brief(monkeypatch):
    torch.manual_seed(0)
    for example in (demo, real_activations, w8a8):
        monkeypatch.setattr(example, "median_seconds", lambda call, at_least=0: measure.median_seconds(call, 0))


def tiny_llama():
    sizes = dict(hidden_size=32, intermediate_size=72, num_hidden_layers=2, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(vocab_size=512, initializer_range=0.2, **sizes))


@pytest.fixture
def folders(tmp_path):
    words = sorted(set(measure.sample_text("evaluation").split()))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    t5 = T5Config(
        vocab_size=512, d_model=32, d_ff=72, d_kv=8, num_layers=3, num_heads=2, feed_forward_proj="gated-gelu"
    )
    for name, model in (("llama", tiny_llama()), ("t5", T5Model(t5))):
        model.save_pretrained(tmp_path / name)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / name)
    return str(tmp_path / "llama"), str(tmp_path / "t5")


def expert_inputs():
    tensors = [torch.randn(200, 128), torch.randn(5, 512, 128) / 11, torch.randn(5, 128, 256) / 16]
    return [tensor.bfloat16().requires_grad_() for tensor in tensors] + [torch.rand(200, requires_grad=True)]


def output_and_gradients(experts, inputs, grad):
    output = experts(*inputs, ENDS)
    return [tensor.detach().float() for tensor in (output, *torch.autograd.grad(output, inputs, grad))]


def test_demo(capsys):
    demo.main(["--tokens", "64", "--hidden", "128"])
    out = capsys.readouterr().out
    assert gq.cpu_isa() in out
    assert (out.count("GB/s"), out.count("x eager PyTorch")) == (2, 2)
    assert [25 < float(db) < 45 for db in re.findall(r"([\d.]+) dB", out)] == [True] * 3


def test_experts_and_their_gradients_follow_bfloat16():
    inputs, grad = expert_inputs(), torch.randn(200, 128).bfloat16()
    expected = output_and_gradients(mxfp8_experts.bfloat16_experts, inputs, grad)
    actual = output_and_gradients(mxfp8_experts.mx_experts, inputs, grad)
    for exact, quantized in zip(expected, actual, strict=True):
        assert 20 < measure.snr_db(exact, quantized) < 35
    assert not actual[2][[0, 2]].any()  # the experts with no tokens


def test_checkpointing_frees_the_quantized_activations(monkeypatch):
    sides, columns = mxfp8_experts.sides, []

    def watch(pair):
        columns.extend(weakref.ref(array.untyped_storage()) for array in (pair.col.data, pair.col.scales))
        return sides(pair)

    inputs, grad = expert_inputs(), torch.randn(200, 128).bfloat16()
    expected = torch.autograd.grad(mxfp8_experts.mx_experts(*inputs, ENDS), inputs, grad)
    monkeypatch.setattr(mxfp8_experts, "sides", watch)
    output = torch.utils.checkpoint.checkpoint(mxfp8_experts.mx_experts, *inputs, ENDS, use_reentrant=False)
    assert [column() for column in columns] == [None] * 4
    torch.testing.assert_close(torch.autograd.grad(output, inputs, grad), expected, rtol=0, atol=0)


def test_scaled_products_get_operands_that_mean_the_same(monkeypatch):
    """With no Blackwell GPU, torch checks the operands on the meta device, and a stand-in multiplies them."""
    check, calls = torch._scaled_grouped_mm, []

    def decode(data, scales):
        """Reads one group's [rows, K] from the front of `scales`, by cuBLAS's layout. Also returns the rest."""
        row_tiles, col_tiles = -(-len(data) // 128), -(-data.shape[1] // 128)
        tiles = scales[: row_tiles * col_tiles * 512].float().view(row_tiles, col_tiles, 32, 4, 4)
        plain = tiles.permute(0, 3, 2, 1, 4).reshape(row_tiles * 128, col_tiles * 4).repeat_interleave(32, dim=1)
        return data.float() * plain[: len(data), : data.shape[1]], scales[tiles.numel() :]

    def stand_in(a, b, a_scales, b_scales, ends, out_dtype):
        calls.append(check(*(tensor.to("meta") for tensor in (a, b, a_scales, b_scales, ends)), out_dtype=out_dtype))
        a_scales, b_scales, parts = a_scales.flatten(), b_scales.flatten(), []
        for group, span in enumerate(map(slice, [0, *ends.tolist()], ends.tolist())):
            left, a_scales = decode(a[span] if b.ndim == 3 else a[:, span], a_scales)
            right, b_scales = decode((b[group] if b.ndim == 3 else b[span]).T, b_scales)
            skipped = b.ndim == 2 and span.start == span.stop  # the real product leaves that part unwritten
            parts.append(left @ right.T + (torch.nan if skipped else 0))
        return torch.cat(parts).view(calls[-1].shape).to(out_dtype)

    inputs, grad = expert_inputs(), torch.randn(200, 128).bfloat16()
    expected = output_and_gradients(mxfp8_experts.mx_experts, inputs, grad)
    monkeypatch.setattr(mxfp8_experts, "has_scaled_product", lambda _: True)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", stand_in)
    actual = output_and_gradients(mxfp8_experts.mx_experts, inputs, grad)
    assert len(calls) == 6
    for dequantized, scaled in zip(expected, actual, strict=True):
        assert measure.snr_db(dequantized, scaled) > 50


def test_training_learns_and_plots(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(train_moe, "CHECKPOINTS", 1)
    assert train_moe.main(["--steps", "12", "--seeds", "1", "--plot", str(tmp_path / "loss.png")]) == 0
    losses = [float(loss) for loss in re.findall(r"\d\.\d{4}", capsys.readouterr().out)]
    assert len(set(losses)) == 3
    assert max(losses) < 5  # guessing gives 5.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_real_activations(folders, capsys):
    real_activations.main(["--swiglu", folders[0], "--geglu", folders[1]])
    out = capsys.readouterr().out
    assert re.findall(r"(\d) layers of \[\d+, 2 x 72\]", out) == ["3", "2"]
    worst = [float(db) for db in re.findall(r"\( ?([\d.]+)\)", out)]
    assert len(worst) == 14 + 2 * len(real_activations.FORMATS)
    assert min(worst[:6]) > 25  # INT8 and E4M3
    assert min(worst) > 12


@torch.no_grad()
def test_int8_feed_forward_follows_the_original():
    model, tokens = tiny_llama(), torch.randint(512, (1, 200))
    converted = copy.deepcopy(model)
    w8a8.convert(converted, tokens)
    x = torch.randn(2, 20, 32)
    for original, layer in zip(model.model.layers, converted.model.layers, strict=True):
        assert 30 < measure.snr_db(original.mlp(x), layer.mlp(x)) < 60


@pytest.mark.parametrize("width", [64, 575, 1536])
def test_the_int8_product_is_exact_at_the_extremes(width):
    weight = torch.randn(48, width)
    weight[0], weight[1], weight[2, ::2] = 1, -1, 0
    layer = w8a8.Int8Linear(weight, weight.abs().amax(dim=0))  # so that nothing is smoothed
    integers, scales = w8a8.quantize_weight(weight)
    data = torch.randint(-127, 128, (20, width), dtype=torch.int8)
    data[0], data[1], data[2] = 127, -127, integers[3].sign() * 127
    sums = layer(data, torch.ones(20, 1)).double() / scales
    torch.testing.assert_close(sums, data.double() @ integers.double().T, rtol=2**-22, atol=0.5)


def test_w8a8(folders, capsys):
    w8a8.main(["--model", folders[0]])
    lines = [line.rsplit(maxsplit=4) for line in capsys.readouterr().out.splitlines()[3:]]
    assert [line[0] for line in lines] == ["float32", "W8A8, eager PyTorch", "W8A8, glu_quant"]
    assert [float(line[1]) for line in lines] == pytest.approx([float(lines[0][1])] * 3, rel=0.005)


def test_a_folder_without_a_model_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^cannot load [^\n]*config.json[^\n]*$"):
        w8a8.main(["--model", str(tmp_path)])
