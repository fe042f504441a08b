"""Times `gatequant convert` beside `cp -r` and llm-compressor, on a Llama-shaped checkpoint of random weights."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from gatequant.cli.convert import TARGETS

GATEQUANT = Path(sys.executable).with_name("gatequant")
HIDDEN, INNER, KEYS, VOCABULARY = 2048, 8192, 512, 32000
LAYER = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
}
LAYERS_PER_SHARD = 4
PEER_SCHEMES = {
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "mxfp6": "MXFP6A16",
    "mxfp8": "MXFP8",
    "fp8_block": "FP8_BLOCK",
}
PEER = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(sys.argv[1], sys.argv[2], scheme=sys.argv[3], ignore=["lm_head", "model.embed_tokens"])
"""


def peer_command(python: str, source: Path, target: Path, fmt: str) -> list[str | Path]:
    return [python, "-c", PEER, source, target, PEER_SCHEMES[fmt]]


def write_checkpoint(folder: Path, layers: int) -> None:
    pool = (0.02 * np.random.default_rng(0).standard_normal(VOCABULARY * HIDDEN, np.float32)).astype("bfloat16")
    shards = [{"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}]
    for first in range(0, layers, LAYERS_PER_SHARD):
        numbers = range(first, min(first + LAYERS_PER_SHARD, layers))
        shards.append({f"model.layers.{n}.{name}": shape for n in numbers for name, shape in LAYER.items()})
    folder.mkdir()
    places: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{name}.weight": pool[: np.prod(shape)].reshape(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))


def private_bytes(process: int) -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def measure(command: list[str | Path], target: Path) -> tuple[float, int]:
    """The seconds that a command takes, start-up included, and the most private memory that it was seen to hold."""
    os.sync()
    start, memory = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory = max(memory, private_bytes(process.pid))
            time.sleep(0.01)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    shutil.rmtree(target)
    return seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=14, help="0.12 GB each, after 0.26 GB of embeddings and head")
    parser.add_argument("--to", nargs="+", choices=TARGETS, default=list(PEER_SCHEMES))
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has llmcompressor; it runs once a format")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "source"), Path(scratch, "target")
        write_checkpoint(source, args.layers)
        print(f"{sum(file.stat().st_size for file in source.iterdir()) / 1e9:.2f} GB, median of {args.rounds} rounds")
        commands: dict[str, list[str | Path]] = {"cp -r": ["cp", "-r", source, target]}
        commands["cp -r, then sync"] = ["sh", "-c", 'cp -r "$0" "$1" && sync -f "$1"', source, target]
        commands |= {f"gatequant {fmt}": [GATEQUANT, "convert", source, target, "--to", fmt] for fmt in args.to}
        # Each command's rounds follow one another, and so reuse its pages: a virtual machine is slow to give new ones.
        results = {name: [measure(command, target) for _ in range(args.rounds)] for name, command in commands.items()}
        for fmt in filter(PEER_SCHEMES.get, args.to if args.peer else ()):
            results[f"llm-compressor {fmt}"] = [measure(peer_command(args.peer, source, target, fmt), target)]
    for name, runs in results.items():
        seconds, memory = zip(*runs, strict=True)
        spread = f"({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"{name:26}{statistics.median(seconds):7.2f} s {spread:18}{max(memory) / 1e9:6.2f} GB private")


if __name__ == "__main__":
    main()
