"""A small Mixtral whose experts train in MXFP8: the forward product and both gradient products take MX operands."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import gatequant as gq


def main() -> None:
    torch.manual_seed(0)
    config = MixtralConfig(vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
    model = gq.nn.convert(MixtralForCausalLM(config), "mxfp8", mode="train")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    text = torch.tensor([list(b"Experts may have any number of tokens, or none.")])
    for step in range(10):
        loss = model(text, labels=text).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
