"""`gatequant convert` takes folders as people have them, and loses nothing when it fails."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_helpers import config_of, same_bytes, save_folder, tensors_of
from cli_helpers import snapshot
from safetensors.torch import save_file

from gatequant.cli.checkpoints import writing
from gatequant.cli.checkpoints.formats import FORMATS

INDEX = Path("base/model.safetensors.index.json")
SHARDS = {
    "one.safetensors": {"layers.0.fc.weight": (64, 128), "embed.weight": (4, 128)},
    "two.safetensors": {"layers.1.fc.weight": (64, 128), "norm.weight": (128,)},
}
LINE = "convert base small --to mxfp4"


@pytest.fixture(autouse=True)
def base(inputs):
    Path("base").mkdir()
    Path("base/config.json").write_text('{"model_type": "ours", "torch_dtype": "bfloat16"}')
    for shard, shapes in SHARDS.items():
        save_file({name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}, f"base/{shard}")
    INDEX.write_text(json.dumps({"weight_map": {name: shard for shard in SHARDS for name in SHARDS[shard]}}))


def run_with(prelude):
    code = f"import os, resource, signal, sys, gatequant_launcher\nsys.dont_write_bytecode = True\n{prelude}\n"
    argv = [sys.executable, "-c", f"{code}sys.exit(gatequant_launcher.main())", *LINE.split()]
    return subprocess.run(argv, capture_output=True, text=True)


def test_a_folder_of_the_hub_cache(command):
    extras = ["tokenizer.json", "model.py", "1_Pooling/config.json"]
    for name in (*extras, "pytorch_model.bin", "original/consolidated.00.pth", ".git/HEAD"):
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_text(name)
    Path("blobs").mkdir()
    for number, path in enumerate([path for path in Path("base").rglob("*") if path.is_file()]):
        path.symlink_to(os.path.relpath(path.rename(f"blobs/{number}"), path.parent))
    assert "Not copied: original, pytorch_model.bin" in command(LINE)
    shutil.rmtree("blobs")
    written = {str(path.relative_to("small")) for path in Path("small").rglob("*") if path.is_file()}
    assert written == {*extras, *SHARDS, "config.json", INDEX.name}
    assert all(Path("small", name).read_text() == name for name in extras)
    index, tensors = json.loads(Path("small", INDEX.name).read_text()), tensors_of("small")
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert config_of("small")["model_type"] == "ours"


def test_tensors_of_any_kind_are_copied(command):
    others = {"mask": torch.ones(3, 3, dtype=torch.bool), "step": torch.tensor(7), "empty": torch.ones(0, 4)}
    others |= {"bias": torch.tensor([-torch.inf]), "one": torch.tensor(1.0), "ids": torch.ones(1, 3, dtype=torch.uint8)}
    save_folder("mixed", others | {"layers.0.fc.weight": torch.zeros(3, 32)})
    command("convert mixed small --to nvfp4")
    command("convert small back --to bfloat16")
    back = tensors_of("back")
    assert not back["layers.0.fc.weight"].any()
    for name, tensor in others.items():
        assert (back[name].dtype, back[name].shape) == (tensor.dtype, tensor.shape)
        assert not tensor.numel() or same_bytes(back[name], tensor)


def test_a_shard_whose_data_is_not_aligned(command):
    command(LINE)
    content = Path("base/one.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    Path("base/one.safetensors").write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    command("convert base again --to mxfp4")
    assert Path("again/one.safetensors").read_bytes() == Path("small/one.safetensors").read_bytes()


def test_nothing_is_overwritten(command):
    Path("empty").mkdir()
    Path("dangling").symlink_to("absent")
    for name in ("base", "in", "empty", "dangling"):
        assert f"{name} exists" in command.refuses(f"convert base {name} --to mxfp4")
    assert "cannot write absent/small: No such file" in command.refuses("convert base absent/small --to mxfp4")


def test_a_folder_that_appears_meanwhile_is_kept(command, monkeypatch):
    monkeypatch.setattr(writing, "flush", lambda _: Path("small").mkdir(exist_ok=True))
    status, _, err = command.attempt(LINE)
    assert (status, "small exists" in err) == (2, True)
    assert sorted(os.listdir()) == ["base", "in", "small"]
    assert not os.listdir("small")


def test_a_damaged_folder(command):
    shard = Path("base/two.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "two.safetensors is truncated" in command.refuses(LINE)
    save_file({"norm.weight": torch.ones(128)}, shard)
    assert "two.safetensors lacks layers.1.fc.weight" in command.refuses(LINE)
    shard.unlink()
    assert "cannot read base/two.safetensors: No such file" in command.refuses(LINE)
    for text, cause in [('{"weight_map": {', "is not JSON"), ("[]", "JSON object"), ("{}", "no weight_map")]:
        INDEX.write_text(text)
        assert cause in command.refuses(LINE)
    INDEX.unlink()
    assert "has neither model.safetensors" in command.refuses(LINE)
    Path("base/config.json").unlink()
    assert "cannot read base/config.json" in command.refuses(LINE)
    assert "in is not a folder" in command.refuses("convert in small --to mxfp4")


def test_an_index_that_points_outside(command):
    for shard in ("../in", Path("in").absolute(), "a/../../in"):
        INDEX.write_text(json.dumps({"weight_map": {"x": str(shard)}}))
        assert f"points outside the folder, to {shard}" in command.refuses(LINE)


@pytest.mark.parametrize("fmt", [*FORMATS, "bfloat16"])
@pytest.mark.parametrize(
    ("name", "value"),
    [("layers.1.fc.weight", torch.nan), ("layers.1.fc.weight", -torch.inf), ("norm.weight", -torch.nan)],
)
def test_a_weight_that_is_not_finite(command, fmt, name, value):
    tensors = {key: torch.ones(shape) for key, shape in SHARDS["two.safetensors"].items()}
    tensors[name].view(-1)[-3] = value
    save_file(tensors, "base/two.safetensors")
    assert f"two.safetensors: {name} holds a NaN" in command.refuses(f"convert base small --to {fmt}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--to nvfp4 --scale-rule floor", "nvfp4 takes search or amax"),
        ("--to bfloat16 --scale-rule search", "bfloat16 takes none"),
        ("--to bfloat16 --for vllm", "--for needs a quantized format"),
        ("--to mxfp4 --skip fc2", '--skip "fc2" matches no tensor'),
        ("--to mxfp4 --skip fc", "no weight to convert"),
    ],
)
def test_options_that_would_do_nothing(command, flags, cause):
    assert cause in command.refuses(f"convert base small {flags}")


def test_a_disk_that_is_too_small(command, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    assert "and the disk has 0.0 MB free" in command.refuses(LINE)


def test_a_disk_that_fills_up():
    before = snapshot()
    result = run_with("resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))")
    assert (result.returncode, result.stderr) == (2, "gatequant: cannot write small: File too large\n")
    assert snapshot() == before


def test_ctrl_c():
    before = snapshot()
    result = run_with("signal.signal(2, signal.SIG_DFL); os.fsync = lambda _: signal.raise_signal(2)")
    assert result.returncode == -signal.SIGINT
    assert result.stderr == "gatequant: stopped by SIGINT; small was not written\n"
    assert snapshot() == before


def test_progress_shows_and_names_stay_text(command, monkeypatch):
    save_folder("odd", {"layers.0.\x1b[2J.weight": torch.randn(4, 32), "embed\x07": torch.ones(2, 2)})
    monkeypatch.setattr("gatequant.cli.console.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, out, err = command.attempt("convert odd small --to mxfp4")
    assert "converting" in err
    assert out.replace("\n", "").isprintable()
    assert r"layers.0.\x1b[2J.weight" in out
