"""Serves a Hugging Face model on INT8 weights and INT8 activations, beside the same model in bfloat16.

A few channels of real activations are far larger than the rest, so a short calibration text gives each channel
a factor that moves part of its range into the weights (SmoothQuant's method).
"""

import argparse
import copy
from typing import Any

import torch
from measure import describe_machine, sample_text
from perplexity import perplexity
from pretrained import load_pretrained
from transformers import AutoModelForCausalLM

import gatequant as gq


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    args = parser.parse_args(argv)

    model, tokenizer = load_pretrained(AutoModelForCausalLM, args.model, torch.bfloat16)
    calibration, text = (
        tokenizer(sample_text(name), return_tensors="pt").input_ids for name in ("calibration", "evaluation")
    )
    print(describe_machine())
    print(f"{args.model}, reading {text.numel()} tokens in one pass")
    print(f"{'':30}{'perplexity':>12}{'MB':>6}")

    def show(label: str, model: Any) -> None:
        tensors = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}  # some are tied
        print(f"{label:30}{perplexity(model, [text]):12.2f}{sum(tensors.values()) / 1e6:6.0f}", flush=True)

    show("bfloat16", model)
    only: Any
    for only in ("mlp", "all"):
        for batches in (None, calibration):
            served = gq.nn.convert(
                copy.deepcopy(model), "int8", mode="serve", only=only, calibration=batches, verbose=False
            )
            show(f"W8A8, only={only}" + ("" if batches is None else ", smoothed"), served)


if __name__ == "__main__":
    main()
