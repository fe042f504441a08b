"""The block formats of checkpoints, as compressed-tensors stores and describes them."""

from typing import Any, NamedTuple


class Format(NamedTuple):
    name: str
    """As `--to` and `mx_quant` know it."""
    layout: str
    """compressed-tensors' name for it."""
    bits: int
    block: int
    scale_code: str
    scale_rules: tuple[str, ...]
    """The default comes first; docs/checkpoints.md has the measurements that chose it."""

    @property
    def data_name(self) -> str:
        return "weight" if self.bits == 8 else "weight_packed"

    @property
    def data_code(self) -> str:
        return "F8_E4M3" if self.bits == 8 else "U8"

    @property
    def block_rows(self) -> int:
        return self.block if self is FP8_BLOCK else 1

    def scale_shape(self, rows: int, cols: int) -> tuple[int, int]:
        return -(-rows // self.block_rows), -(-cols // self.block)

    def description(self, of_activations: bool = False) -> dict[str, Any]:
        """compressed-tensors' QuantizationArgs."""
        common = {"num_bits": self.bits, "type": "float", "symmetric": True, "dynamic": of_activations}
        if self is NVFP4:
            return common | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
        if self is not FP8_BLOCK:
            return common | {"strategy": "group", "group_size": self.block, "scale_dtype": "torch.uint8"}
        if of_activations:
            return common | {"strategy": "group", "group_size": self.block}
        return common | {"strategy": "block", "block_structure": [self.block, self.block]}


PLAIN_RULE = "amax"  # the command's name for scale_rule=None, where scales are no powers of two
NVFP4 = Format("nvfp4", "nvfp4-pack-quantized", 4, 16, "F8_E4M3", ("search", PLAIN_RULE))
MXFP4 = Format("mxfp4", "mxfp4-pack-quantized", 4, 32, "U8", ("search", "even", "rceil", "floor", "ceil"))
MXFP6 = Format("mxfp6", "mxfp6-pack-quantized", 6, 32, "U8", ("even", "search", "rceil", "floor", "ceil"))
MXFP8 = Format("mxfp8", "mxfp8-quantized", 8, 32, "U8", ("rceil", "search", "even", "floor", "ceil"))
FP8_BLOCK = Format("fp8_block", "float-quantized", 8, 128, "F32", (PLAIN_RULE, "rceil"))
FORMATS = {fmt.name: fmt for fmt in (NVFP4, MXFP4, MXFP6, MXFP8, FP8_BLOCK)}
