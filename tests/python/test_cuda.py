"""What only a GPU can show. tests/cuda holds the kernels' bytes against the reference."""

import pytest
import torch

import gatequant as gq
from helpers import CALLS, arrays, assert_same, call, poison, randn, wide

pytestmark = pytest.mark.skipif(
    not (gq.built_with_cuda() and torch.cuda.is_available()), reason="needs a GPU, and a build with CUDA"
)


def on_gpu(tensor):
    return tensor.cuda()


def on_cpu(result):
    return [array.cpu() for array in arrays(result)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("cols", [4, 96, 2880, 3420])
def test_the_cpus_bytes(name, cols):
    x, ends = wide(300, 2 * cols), torch.tensor([44, 128, 128, 300])
    x[7, 3], x[200, 1] = torch.nan, 2.0**-130
    result = call(name, x, ends, on_gpu)
    assert all(array.is_cuda for array in arrays(result))
    assert_same(on_cpu(call(name, x, ends, on_gpu, out=poison(result))), call(name, x, ends))


@pytest.mark.parametrize("layout", ["plain", "paired", "gemm"])
def test_dequantize(layout):
    v, ends = wide(300, 200), torch.tensor([44, 44, 300])
    sides = gq.mx_quant(v.cuda(), layout=layout, group_ends=ends.cuda())
    for side, wanted in zip(sides, gq.mx_quant(v, layout=layout, group_ends=ends), strict=True):
        assert_same(side.dequantize().cpu(), wanted.dequantize())


@pytest.mark.parametrize("name", CALLS)
def test_offsets_past_32_bits(name):
    dense, ends = randn(70, 128, dtype=torch.float16).cuda(), torch.tensor([66, 70]).cuda()
    x = dense.new_empty(70, 2**25)[:, :128].copy_(dense)
    assert_same(call(name, x, ends), call(name, dense, ends))


def test_outputs_past_32_bits():
    tile = randn(64, 2 * 4096).cuda()
    repeats = 2**31 // (64 * 4096) + 1
    rows = 64 * repeats
    whole = gq.swiglu_mx_quant_with_dual_axis(tile.repeat(repeats, 1), [rows - 64, rows])
    alone = gq.swiglu_mx_quant_with_dual_axis(tile)
    assert_same([whole.y1[-64:], whole.mx_scale1[-64:], whole.y2[-64:], whole.mx_scale2[-2:-1]], alone)


def test_more_rows_than_a_grid_axis_holds():
    x, ends = randn(2_200_000, 4), torch.tensor([44, 2_200_000])
    for name in CALLS:
        assert_same(on_cpu(call(name, x, ends, on_gpu)), call(name, x, ends))


def test_a_call_waits_for_a_slow_producer_on_its_stream():
    values = wide(256, 512).cuda()
    x = torch.zeros_like(values)
    wanted = on_cpu(gq.glu_mx_quant(values))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = gq.glu_mx_quant(x.copy_(values))
    torch.cuda.synchronize()
    assert_same(on_cpu(result), wanted)


def test_a_large_run_repeats():
    x, ends = wide(4096, 4096).cuda(), torch.tensor([44, 44, 1000, 4096]).cuda()
    for name in CALLS:
        first, again = call(name, x, ends), call(name, x, ends)
        for _ in range(10):
            assert_same(call(name, x, ends, out=poison(again)), first)


@pytest.mark.parametrize("layout", ["paired", "gemm"])
def test_a_graph_replays_with_new_group_ends(layout):
    x = wide(300, 512)
    gpu_x, gpu_ends = x.cuda(), torch.tensor([100, 200, 300]).cuda()
    gq.glu_mx_quant(gpu_x, layout=layout, group_ends=gpu_ends, allow_unused_rows=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gq.glu_mx_quant(gpu_x, layout=layout, group_ends=gpu_ends, allow_unused_rows=True)
    for ends in ([44, 44, 300], [0, 1, 170]):
        gpu_ends.copy_(torch.tensor(ends))
        graph.replay()
        assert_same(on_cpu(result), gq.glu_mx_quant(x, layout=layout, group_ends=ends, allow_unused_rows=True))


def test_broken_group_ends_give_nan_scales():
    result = gq.swiglu_mx_quant_with_dual_axis(wide(64, 128).cuda(), torch.tensor([50, 40, 64]).cuda())
    assert (result.mx_scale1.view(torch.uint8) == 255).all()
    assert (result.mx_scale2.view(torch.uint8) == 255).all()


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="scale"):
        gq.gate_gelu_quant(randn(4, 8).cuda(), torch.ones(4))


def test_under_torch_compile():
    x = wide(64, 256).cuda()
    assert_same(
        torch.compile(gq.swiglu_mx_quant_with_dual_axis, fullgraph=True)(x), gq.swiglu_mx_quant_with_dual_axis(x)
    )


def test_strided_input_and_fp4_with_deterministic_algorithms():
    x = wide(256, 64)
    torch.use_deterministic_algorithms(True)
    try:
        result = gq.mx_quant(x.cuda().T, fmt="e2m1")
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(on_cpu(result), gq.mx_quant(x.T, fmt="e2m1"))
