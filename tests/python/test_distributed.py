"""DTensor results against one process's bytes, on gloo ranks."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import gatequant as gq
from gatequant.distributed import paired_columns
from helpers import CALLS, GATES, LAYOUTS, RECIPES, arrays, assert_same, call, randn

WHOLE, ROWS, COLUMNS, PAIRED = Replicate(), Shard(0), Shard(1), paired_columns()
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def spread(mesh, tensor, *placements):
    return distribute_tensor(tensor, mesh, placements or [WHOLE] * mesh.ndim, src_data_rank=None)


def gathered(tensor):
    """Through uint8, since gloo knows no 8-bit floats."""
    local = tensor.to_local().view(torch.uint8) if tensor.itemsize == 1 else tensor.to_local()
    shape, stride = tensor.shape, tensor.stride()
    return DTensor.from_local(local, tensor.device_mesh, tensor.placements, shape=shape, stride=stride).full_tensor()


def check(mesh, function, tensors, *, communicates, **options):
    """`tensors` maps each tensor argument's name to its value and placements."""
    shards = {name: spread(mesh, *given) for name, given in tensors.items()}
    with CommDebugMode() as traffic:
        result = function(**shards, **options)
    expected = function(**{name: given[0] for name, given in tensors.items()}, **options)
    assert (traffic.get_total_counts() > 0) == communicates, (function.__name__, options)
    assert_same([gathered(t) for t in arrays(result)], expected)


def round_trip(v, **options):
    return [side.dequantize() for side in gq.mx_quant(v, **options) if side is not None]


def whole_blocks_need_no_communication(mesh):
    def local(function, tensors, **options):
        check(mesh, function, tensors, communicates=False, **options)

    x, grad, ends = randn(256, 512), randn(256, 256, seed=1), torch.tensor([0, 44, 128, 129, 200, 256])
    weight, scale = torch.linspace(0.5, 2, 256), torch.linspace(1, 30, 256)
    for split in (ROWS, PAIRED):
        local(gq.gate_gelu_quant, dict(x=(x, split), scale=(scale,)))
        local(gq.swiglu_mx_quant_with_dual_axis, dict(x=(x, split)), dst_type="e2m1", activate_left=False)
        local(gq.glu_quant, dict(x=(x, split), smooth=(scale,), row_weight=(weight,)), block=128)
    local(gq.swiglu_mx_quant_with_dual_axis, dict(x=(x, ROWS), group_index=(ends, ROWS)))
    local(gq.swiglu_mx_quant_with_dual_axis, dict(x=(x, PAIRED), group_index=(ends,)))
    local(gq.glu_quant, dict(x=(x[:77], ROWS), row_weight=(weight[:77], ROWS)))
    local(gq.glu_mx_quant, dict(x=(x.view(4, 64, 512), ROWS), row_weight=(weight.view(4, 64), ROWS)))
    local(gq.glu_mx_quant, dict(x=(x, ROWS), group_ends=(ends.clamp(max=230), ROWS)), allow_unused_rows=True)
    local(gq.glu_backward_mx_quant, dict(grad=(grad, ROWS), x=(x, ROWS), row_weight=(weight, ROWS)))
    for split in (ROWS, COLUMNS):
        halves = dict(gate=(x[:, :256], split), up=(x[:, 256:], split))
        local(lambda gate, up: gq.glu_mx_quant((gate, up), activation="relu2"), halves)
        local(lambda grad, gate, up: gq.glu_backward_mx_quant(grad, (gate, up)), halves | dict(grad=(grad, split)))
        local(gq.quant, dict(v=(grad, split), smooth=(scale,)), block=128)
    local(round_trip, dict(v=(x[:77], ROWS)), axes="row")
    local(round_trip, dict(v=(x, ROWS), group_ends=(ends, ROWS)))
    for layout in LAYOUTS:
        rows, cols = ("row", "col") if layout == "gemm" else ("both", "both")
        for function in (gq.mx_quant, round_trip):
            local(function, dict(v=(x, ROWS)), layout=layout, axes=rows)
            local(function, dict(v=(x, COLUMNS)), layout=layout, axes=cols, fmt="e2m1")
        for gate in GATES:
            split, options = COLUMNS if gate == "interleaved" else PAIRED, dict(gate=gate, layout=layout, axes=cols)
            local(gq.glu_mx_quant, dict(x=(x, split)), **options)
            local(gq.glu_backward_mx_quant, dict(grad=(grad, COLUMNS), x=(x, split)), **options)


def recipes_give_the_whole_matrix_s_bytes(mesh):
    x, ends = randn(256, 512) * torch.linspace(1, 9, 512).bfloat16(), torch.tensor([0, 44, 128, 129, 200, 256])
    random = dict(rounding="stochastic", seed=11)
    for split in (ROWS, COLUMNS):
        for recipe in RECIPES:
            for function in (gq.mx_quant, round_trip, gq.fake_quant):
                check(mesh, function, dict(v=(x, split)), communicates=recipe["fmt"] == "nvfp4", **recipe)
        given = dict(v=(x, split), amax=(torch.tensor([9.0]),), seed=(torch.tensor([4]),))
        check(mesh, round_trip, given, communicates=False, fmt="nvfp4", rounding="stochastic")
        by_group = dict(v=(x, split), group_ends=(ends, ROWS if split is ROWS else WHOLE))
        check(mesh, round_trip, by_group, communicates=split is COLUMNS, fmt="nvfp4", amax="group")
        check(mesh, round_trip, by_group, communicates=True, fmt="nvfp4")
        check(mesh, round_trip, dict(v=(x, split)), communicates=split is COLUMNS, fmt="nvfp4", amax="row", axes="row")
        check(
            mesh,
            gq.mx_quant,
            dict(v=(x, split)),
            communicates=True,
            fmt="nvfp4",
            layout="gemm",
            axes="col",
            hadamard=True,
        )
        check(mesh, round_trip, dict(v=(x, split)), communicates=True, fmt="fp8_block", layout="gemm")
    check(mesh, gq.fake_quant, dict(v=(x[:77, :33], ROWS)), communicates=False, **random)
    check(mesh, gq.fake_quant, dict(v=(x[:77, :33], ROWS)), communicates=True, fmt="nvfp4")
    for split in (ROWS, Shard(2)):
        check(mesh, gq.fake_quant, dict(v=(x.view(4, 64, 512), split)), communicates=False, **random)
    for gate, split in (("left", PAIRED), ("interleaved", COLUMNS)):
        check(mesh, gq.glu_mx_quant, dict(x=(x, split)), communicates=True, gate=gate, fmt="nvfp4", **random)
        backward = dict(grad=(x[:, :256], COLUMNS), x=(x, split))
        check(mesh, gq.glu_backward_mx_quant, backward, communicates=gate == "left", gate=gate, **random)

    def quantize(w):
        return gq.fake_quant(w, "nvfp4", **random)

    for run in (quantize, torch.compile(quantize, fullgraph=True, backend="aot_eager")):
        w = spread(mesh, x, ROWS).requires_grad_()
        result = run(w)
        (result * 2).sum().backward()
        assert_same([result.full_tensor(), w.grad.full_tensor()], [quantize(x), torch.full_like(x, 2)])


def other_placements_are_redistributed(mesh):
    def moved(function, tensors, **options):
        check(mesh, function, tensors, communicates=True, **options)

    x, ends = randn(256, 512), torch.tensor([100, 256])
    moved(gq.swiglu_mx_quant_with_dual_axis, dict(x=(x, COLUMNS)))
    moved(gq.swiglu_mx_quant_with_dual_axis, dict(x=(x[:192], ROWS)))
    moved(gq.swiglu_mx_quant_with_dual_axis, dict(x=(x[:, :384], PAIRED)))
    moved(gq.swiglu_mx_quant_with_dual_axis, dict(x=(x, ROWS), group_index=(ends,)))
    moved(gq.glu_mx_quant, dict(x=(x, PAIRED)), gate="interleaved")
    moved(gq.glu_mx_quant, dict(x=(x.view(4, 64, 512), Shard(1))))
    moved(gq.glu_quant, dict(x=(x, PAIRED)))
    moved(gq.glu_backward_mx_quant, dict(grad=(x[:, :256],), x=(x, PAIRED), row_weight=(torch.ones(256),)))
    for split in (ROWS, COLUMNS):
        moved(gq.mx_quant, dict(v=(x, split)), layout="gemm")
        moved(round_trip, dict(v=(x, split), group_ends=(ends,)), layout="gemm")
    halves = DTensor.from_local(x.float() / 2, mesh, [Partial()])
    assert_same([gathered(t) for t in gq.glu_quant(halves)], gq.glu_quant(x.float()))
    for name in CALLS:
        result = call(name, x, ends, convert=lambda tensor: spread(mesh, tensor))
        assert_same([t.to_local() for t in arrays(result)], call(name, x, ends))


def the_rest_is_refused(mesh):
    x = spread(mesh, randn(256, 128), ROWS)
    with pytest.raises(TypeError, match="group_ends is a plain tensor"):
        gq.mx_quant(x, group_ends=[128, 256])
    with pytest.raises(TypeError, match="out"):
        gq.glu_quant(x, out=gq.glu_quant(x))
    straddling = spread(mesh, torch.tensor([50, 100, 120, 256]), ROWS)
    with pytest.raises((RuntimeError, ValueError), match=r"does not end at its last row|group_ends\[0\] is -8"):
        gq.mx_quant(x, group_ends=straddling)


def graphs_take_dtensors(mesh):
    x = randn(256, 256)
    compiled = torch.compile(gq.swiglu_mx_quant_with_dual_axis, fullgraph=True, backend="aot_eager")
    ends = torch.tensor([5, 128, 128, 256])
    result = compiled(spread(mesh, x, ROWS).requires_grad_(), spread(mesh, ends, ROWS))
    assert_same([gathered(t) for t in result], gq.swiglu_mx_quant_with_dual_axis(x, ends))


def gradients_are_not_lost(mesh):
    def values(w):
        return gq.mx_quant(w, axes="row").row.dequantize()

    for run in (values, torch.compile(values, fullgraph=True, backend="aot_eager")):
        loss = run(spread(mesh, randn(64, 64), ROWS).requires_grad_()).sum()
        with pytest.raises(RuntimeError, match="fake_quant"):
            loss.backward()


def mesh_dimensions_combine(mesh):
    x, ends = randn(256, 256), torch.tensor([5, 128, 128, 256])
    for shape in ((2, 1), (1, 2)):
        grid = init_device_mesh("cpu", shape)
        for tensors in (
            dict(x=(x, ROWS, PAIRED), group_index=(ends, ROWS, WHOLE)),
            dict(x=(x, ROWS, ROWS), group_index=(ends, ROWS, ROWS)),
        ):
            check(grid, gq.swiglu_mx_quant_with_dual_axis, tensors, communicates=False)


def run_rank(rank, meeting_file):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting_file}", timedelta(seconds=120), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    whole_blocks_need_no_communication(mesh)
    recipes_give_the_whole_matrix_s_bytes(mesh)
    other_placements_are_redistributed(mesh)
    the_rest_is_refused(mesh)
    graphs_take_dtensors(mesh)
    gradients_are_not_lost(mesh)
    mesh_dimensions_combine(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_give_one_process_s_bytes(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "ranks",), nprocs=2)
