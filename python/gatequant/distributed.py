"""DTensor rules for torch.ops.gatequant."""
