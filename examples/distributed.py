"""SwiGLU with dual-axis MX quantization on DTensors, split three ways with no communication.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import gatequant as gq
from gatequant.distributed import paired_columns


def whole_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Gathers a result as uint8, since gloo knows no 8-bit floats."""
    assert isinstance(tensor, DTensor)
    return DTensor.from_local(tensor.to_local().view(torch.uint8), tensor.device_mesh, tensor.placements).full_tensor()


def main() -> None:
    device = "cuda" if gq.built_with_cuda() and torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device, (ranks,))

    # Each rank holds 256 tokens for its two experts, or 128 of the hidden columns.
    torch.manual_seed(0)
    x = torch.randn(256 * ranks, 2 * 128 * ranks).to(device, torch.bfloat16)
    ends = torch.tensor([256 * rank + end for rank in range(ranks) for end in (44, 256)], device=device)
    splits: dict[str, tuple[Placement, Placement | None]] = {
        "data parallel": (Shard(0), None),
        "expert parallel": (Shard(0), Shard(0)),
        "tensor parallel": (paired_columns(), Replicate()),
    }

    for name, (x_placement, ends_placement) in splits.items():
        x_shards: torch.Tensor = distribute_tensor(x, mesh, [x_placement])
        ends_shards = None if ends_placement is None else distribute_tensor(ends, mesh, [ends_placement])
        with CommDebugMode() as traffic:
            result = gq.swiglu_mx_quant_with_dual_axis(x_shards, ends_shards, dst_type="e4m3")

        alone = gq.swiglu_mx_quant_with_dual_axis(x, None if ends_shards is None else ends, dst_type="e4m3")
        matches = [torch.equal(whole_bytes(a), b.view(torch.uint8)) for a, b in zip(result, alone, strict=True)]
        assert all(matches), f"{name} differs from one process"
        if dist.get_rank() == 0:
            print(f"{name}: {traffic.get_total_counts()} collectives, same bytes as one process")

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
