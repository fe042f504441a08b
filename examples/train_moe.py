"""Trains a small mixture-of-experts language model in bfloat16 and in MXFP8, and plots both losses.

The model predicts the next byte of the language reference that comes with Python. Nothing bypasses the
experts, so all that it knows passes through the quantized products. MXFP4 is trained too, as a control: it
shows that the loss does notice coarser numbers. Exits with 1 if MXFP8 ends over 1% from bfloat16.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeAlias

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from measure import describe_machine
from mxfp8_experts import bfloat16_experts, mx_experts
from torch import Tensor, nn

import gatequant as gq

Experts: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

RECIPES: dict[str, Experts] = {
    "bfloat16": bfloat16_experts,
    "MXFP8": mx_experts,
    "MXFP4": partial(mx_experts, fmt="e2m1"),
}
VOCABULARY, CONTEXT, WIDTH, HIDDEN, EXPERTS, CHOSEN = 256, 8, 128, 128, 8, 2
BATCH, LEARNING_RATE, CHECKPOINTS, TOLERANCE = 512, 3e-3, 10, 0.01


class Model(nn.Module):
    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts
        self.embedding = nn.Embedding(VOCABULARY, WIDTH // CONTEXT)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.w_in = nn.Parameter(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) / WIDTH**0.5)
        self.w_out = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The loss on each window's last byte, and a penalty that keeps all experts in use."""
        x = F.rms_norm(self.embedding(windows[:, :-1]).flatten(1), [WIDTH])
        affinity = self.router(x).softmax(dim=1)
        weight, expert = (part.flatten() for part in affinity.topk(CHOSEN))
        order = expert.argsort(stable=True)
        token, load = order // CHOSEN, expert.bincount(minlength=EXPERTS)

        tokens, ends = x.index_select(0, token).bfloat16(), load.cumsum(0, dtype=torch.int32)
        outputs = self.experts(tokens, self.w_in.bfloat16(), self.w_out.bfloat16(), weight[order], ends)
        mixed = torch.zeros_like(x).index_add(0, token, outputs.float())
        loss = F.cross_entropy(self.head(F.rms_norm(mixed, [WIDTH])), windows[:, -1])
        return loss, 0.01 * EXPERTS * (affinity.mean(dim=0) * load / len(token)).sum()


def load_windows(device: str) -> tuple[Tensor, Tensor]:
    """Windows of text to train on, and those of every twentieth paragraph, which is held out."""
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for page in topics.values() for part in page.split("\n\n")))

    def windows(held_out: bool) -> Tensor:
        text = "\n".join(part for index, part in enumerate(paragraphs) if (index % 20 == 0) == held_out)
        return torch.tensor(list(text.encode()), device=device).unfold(0, CONTEXT + 1, 1)

    return windows(False), windows(True)


def train(experts: Experts, seed: int, steps: int, training: Tensor, held_out: Tensor) -> dict[int, float]:
    """The held-out loss at some steps. A seed gives every recipe the same weights and batches."""
    torch.manual_seed(seed)
    model = Model(experts).to(training.device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    losses = {}
    for step in range(1, steps + 1):
        loss, penalty = model(training[torch.randint(len(training), [BATCH])])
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
        for (name, losses), color, line in zip(run.items(), ["black", "C0", "C1"], ["-", "--", ":"], strict=True):
            left.plot(list(losses), list(losses.values()), line, color=color, label=None if seed else name, lw=1.2)
            gaps = [100 * (loss / run["bfloat16"][step] - 1) for step, loss in losses.items()]
            right.plot(list(losses), gaps, line, color=color, lw=1.2)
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
    print("seed" + "".join(f"{name:>18}" for name in RECIPES))
    runs, gaps = [], []
    for seed in range(args.seeds):
        runs.append({name: train(experts, seed, args.steps, training, held_out) for name, experts in RECIPES.items()})
        baseline, mxfp8, mxfp4 = (losses[args.steps] for losses in runs[-1].values())
        cells = [f"{baseline:.4f}", *(f"{loss:.4f} ({loss / baseline - 1:+.2%})" for loss in (mxfp8, mxfp4))]
        print(f"{seed:4}" + "".join(f"{cell:>18}" for cell in cells), flush=True)
        gaps.append(abs(mxfp8 / baseline - 1))
    worst = float(torch.tensor(gaps).max())  # unlike Python's max, it keeps a NaN
    plot(runs, args.plot)
    print(f"MXFP8 ends at most {worst:.2%} from bfloat16. The plot is {args.plot}.")
    return 0 if worst <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
