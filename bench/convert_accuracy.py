"""The perplexity of a model after `gatequant convert`, for each format and scale rule, beside llm-compressor's."""

import argparse
import json
import math
import shutil
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from convert_speed import GATEQUANT, peer_command
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from gatequant.cli.checkpoints.formats import FORMATS

WINDOW = 512


def logits_of(folder: Path, windows: torch.Tensor) -> list[torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        return [model(window[None]).logits[0, :-1] for window in windows]


def leave_activations_alone(folder: Path) -> None:
    """So that both converters are judged on their weights, under one setting."""
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
    (folder / "config.json").write_text(json.dumps(config))


def show(title: str, logits: list[torch.Tensor], original: list[torch.Tensor], windows: torch.Tensor) -> None:
    """The last figure is the standard error of the perplexity's ratio to the original's, from the windows' spread."""
    losses, gaps, divergences = [], [], []
    for ours, theirs, window in zip(logits, original, windows, strict=True):
        log_p, log_q = theirs.float().log_softmax(-1), ours.float().log_softmax(-1)
        losses.append(F.nll_loss(log_q, window[1:]))
        gaps.append(losses[-1] - F.nll_loss(log_p, window[1:]))
        divergences.append(F.kl_div(log_q, log_p, log_target=True, reduction="batchmean"))
    perplexity, divergence = math.exp(torch.stack(losses).mean()), torch.stack(divergences).mean()
    error = perplexity * torch.stack(gaps).std() / math.sqrt(len(gaps))
    print(f"{title:28}{perplexity:12.3f}{error:8.3f}{divergence:12.5f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--to", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has llmcompressor")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens, spread over Python's help topics")
    args = parser.parse_args()
    source = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, WINDOW, (len(tokens) - WINDOW) // args.windows)[: args.windows]
    original = logits_of(source, windows)
    print(f"{'':28}{'perplexity':>12}{'±':>8}{'KL, nats':>12}")
    show("unquantized", original, original, windows)
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "target")
        for fmt in args.to:
            ours: list[str | Path] = [GATEQUANT, "convert", source, target, "--to", fmt, "--for", "transformers"]
            commands = {rule: [*ours, "--scale-rule", rule] for rule in FORMATS[fmt].scale_rules}
            if args.peer:
                commands["llm-compressor"] = peer_command(args.peer, source, target, fmt)
            for title, command in commands.items():
                subprocess.run(command, check=True, capture_output=True)
                leave_activations_alone(target)
                show(f"{fmt} {title}", logits_of(target, windows), original, windows)
                shutil.rmtree(target)


if __name__ == "__main__":
    main()
