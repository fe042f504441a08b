"""Trains a small mixture-of-experts language model in bfloat16 and in low precision, and plots the losses.

The model predicts the next byte of the language reference that comes with Python. Nothing bypasses the
experts, so all that it knows passes through the quantized products. Exits with 1 if an FP8 format ends over 1%
from bfloat16 with any seed.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from measure import describe_machine
from torch import Tensor, nn

import gatequant as gq

FORMATS, FP8_COLUMNS = ("bfloat16", "mxfp8", "fp8_block", "nvfp4"), slice(1, 3)
VOCABULARY, CONTEXT, WIDTH, HIDDEN, EXPERTS, CHOSEN = 256, 8, 128, 128, 8, 2
BATCH, LEARNING_RATE, CHECKPOINTS, TOLERANCE = 512, 3e-3, 10, 0.01


class Experts(nn.Module):
    """Plain PyTorch, with the names and arguments that Hugging Face's experts have."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) / WIDTH**0.5)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        mixed = torch.zeros_like(x)
        for expert, (w_in, w_out) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            token, slot = torch.where(chosen == expert)
            gate, up = F.linear(x.index_select(0, token), w_in).chunk(2, dim=1)
            mixed.index_add_(0, token, F.linear(F.silu(gate) * up, w_out) * shares[token, slot, None])
        return mixed


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH // CONTEXT)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = Experts()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The loss on each window's last byte, and a penalty that keeps all experts in use."""
        x = F.rms_norm(self.embedding(windows[:, :-1]).flatten(1), [WIDTH])
        affinity = self.router(x).softmax(dim=1)
        shares, chosen = affinity.topk(CHOSEN)
        with torch.autocast(x.device.type, torch.bfloat16):
            mixed = self.experts(x, chosen, shares)
        loss = F.cross_entropy(self.head(F.rms_norm(mixed, [WIDTH])), windows[:, -1])
        load = chosen.flatten().bincount(minlength=EXPERTS) / chosen.numel()
        return loss, 0.01 * EXPERTS * (affinity.mean(dim=0) * load).sum()


def load_windows(device: str) -> tuple[Tensor, Tensor]:
    """Windows of text to train on, and those of every twentieth paragraph, which is held out."""
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for page in topics.values() for part in page.split("\n\n")))

    def windows(held_out: bool) -> Tensor:
        text = "\n".join(part for index, part in enumerate(paragraphs) if (index % 20 == 0) == held_out)
        return torch.tensor(list(text.encode()), device=device).unfold(0, CONTEXT + 1, 1)

    return windows(False), windows(True)


def train(fmt: str, seed: int, steps: int, training: Tensor, held_out: Tensor) -> dict[int, float]:
    """The held-out loss at some steps. A seed gives every format the same weights and batches."""
    torch.manual_seed(seed)
    model = Model().to(training.device)
    batches = torch.randint(len(training), [steps, BATCH])
    if fmt != "bfloat16":
        gq.nn.convert(model, fmt, mode="train", verbose=False)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    losses = {}
    for step, batch in enumerate(batches, 1):
        loss, penalty = model(training[batch])
        optimizer.zero_grad()
        (loss + penalty).backward()
        optimizer.step()
        schedule.step()
        if (steps - step) % max(1, steps // CHECKPOINTS) == 0:
            with torch.no_grad():
                losses[step] = float(model(held_out)[0])
    return losses


def plot(runs: list[dict[str, dict[int, float]]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    right.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="0.92")
    for seed, run in enumerate(runs):
        for (name, losses), color in zip(run.items(), ["black", "C0", "C2", "C1"], strict=True):
            left.plot(list(losses), list(losses.values()), color=color, label=None if seed else name, lw=1.2)
            gaps = [100 * (loss / run["bfloat16"][step] - 1) for step, loss in losses.items()]
            right.plot(list(losses), gaps, color=color, lw=1.2)
    left.set(xlabel="step", ylabel="nats per byte", title="Held-out loss, one line a seed")
    right.set(xlabel="step", ylabel="%", title="Gap to bfloat16 (grey: within 1%)")
    left.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=Path("build/moe-loss.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")

    device = "cuda" if gq.built_with_cuda() and torch.cuda.is_available() else "cpu"
    training, held_out = load_windows(device)
    print(f"{describe_machine()}, on {device}")
    print(f"Held-out loss after {args.steps} steps; {len(training)} bytes to train on, {len(held_out)} held out")
    print("seed" + "".join(f"{name:>18}" for name in FORMATS))

    def show(label: object, losses: Tensor) -> None:
        cells = [f"{losses[0]:.4f}", *(f"{loss:.4f} ({loss / losses[0] - 1:+.2%})" for loss in losses[1:])]
        print(f"{label:>4}" + "".join(f"{cell:>18}" for cell in cells), flush=True)

    runs, finals = [], []
    for seed in range(args.seeds):
        runs.append({fmt: train(fmt, seed, args.steps, training, held_out) for fmt in FORMATS})
        finals.append(torch.tensor([losses[args.steps] for losses in runs[-1].values()]))
        show(seed, finals[-1])
    table = torch.stack(finals)
    show("mean", table.mean(dim=0))
    plot(runs, args.plot)
    print(f"The plot is {args.plot}.")
    return 0 if ((table[:, FP8_COLUMNS] / table[:, :1] - 1).abs() <= TOLERANCE).all() else 1


if __name__ == "__main__":
    sys.exit(main())
