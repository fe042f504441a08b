"""torch.compile, torch.export and opcheck."""

import io

import pytest
import torch
from torch._dynamo.decorators import mark_unbacked
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import gatequant as gq
from helpers import CALLS, arrays, assert_same, call, poison, randn, raw, run_python

each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs(rows, width=136):
    return randn(rows, width, seed=rows), torch.tensor([0, rows // 3, rows])


def call_and_dequantize(name, x, ends):
    result = call(name, x, ends)
    sides = [side for side in result if side is not None] if isinstance(result, gq.MxPair) else []
    return result, [side.dequantize(torch.bfloat16) for side in sides]


def every_call(x, ends):
    return [call_and_dequantize(name, x, ends) for name in CALLS]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gatequant":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def count_compilations(row_counts, mark, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(every_call, fullgraph=True, backend=counter)
    for rows in row_counts:
        x, ends = inputs(rows)
        mark(x, 0)
        assert_same(compiled(x, ends), every_call(x, ends))
    return counter.frame_count


def test_compiles_once_for_changing_rows():
    assert count_compilations([170, 129, 192, 256, 257, 1024], torch._dynamo.mark_dynamic, "inductor") == 1


def test_compiles_once_down_to_one_row_when_rows_are_unbacked():
    """Otherwise torch specializes on any size that is 1, as ceil(M / 64) is up to 64 rows."""
    assert count_compilations([70, 1, 2, 32, 64, 257], mark_unbacked, "inductor") == 1


def test_compiled_code_reads_the_outputs():
    def layer(x):
        row, col = gq.glu_mx_quant(x * 2, layout="gemm")
        data, scales = gq.glu_quant(x.t().contiguous().t())
        return col.data.float() + 1, row.dequantize() + data * scales

    x = randn(2, 32, 128).flatten(0, 1)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True)(x), layer(x))


def test_compiles_with_out():
    x, ends = inputs(70)
    expected = [call(name, x, ends) for name in CALLS]
    outs = poison([call(name, x, ends.clamp(min=40)) for name in CALLS])

    def fill(x, ends, outs):
        for name, out in zip(CALLS, outs, strict=True):
            call(name, x, ends, out=out)

    if torch.__version__ < "2.16.0a0":
        with pytest.raises(RuntimeError, match=r"Inductor needs torch 2\.16"):
            torch.compile(fill, fullgraph=True)(x, ends, outs)
    torch.compile(fill, fullgraph=True, backend="aot_eager" if torch.__version__ < "2.16.0a0" else "inductor")(
        x, ends, outs
    )
    assert_same(outs, expected)
    assert_same(outs[-1].col.dequantize(), expected[-1].col.dequantize())


def test_a_float_option_follows_its_value():
    def quantize(x, s):
        return gq.glu_quant(x / s, limit=s + 1, up_bias=s * 2), gq.gate_gelu_quant(
            x, x[0, :68].float(), constrain=True, clamp_value=s / 2
        )

    x, compiled = inputs(8)[0] * 4, torch.compile(quantize, fullgraph=True)
    for s in (1.0, 2.0, 4.0):
        assert_same(compiled(x, s), quantize(x, s))


def test_fp4_with_deterministic_algorithms():
    x, quantize = inputs(8)[0], lambda x: gq.mx_quant(x.T, fmt="e2m1")
    expected = quantize(x)
    torch._inductor.utils.get_dtype_size.cache_clear()
    torch.use_deterministic_algorithms(True)
    try:
        with torch._inductor.config.patch(force_disable_caches=True):
            assert_same([quantize(x), torch.compile(quantize, fullgraph=True)(x)], [expected] * 2)
    finally:
        torch.use_deterministic_algorithms(False)


class Module(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, x, ends):
        return [call_and_dequantize(name, x, ends) for name in self.names]


@pytest.mark.parametrize("strict", [False, True])
@torch.fx.experimental._config.patch(backed_size_oblivious=True)
def test_exports_for_any_number_of_rows_and_groups(strict):
    sizes = ({0: torch.export.Dim("rows")}, {0: torch.export.Dim("groups")})
    exported = torch.export.export(Module(list(CALLS)), inputs(70), dynamic_shapes=sizes, strict=strict).module()
    for x, ends in ((randn(300, 136), torch.tensor([7, 300])), (randn(1, 136), torch.tensor([1]))):
        assert_same(exported(x, ends), every_call(x, ends))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("layout", ["plain", "gemm"])
def test_out_in_an_exported_program_takes_on_the_new_ends(layout, strict):
    class Fill(torch.nn.Module):
        def forward(self, x, ends, out):
            gq.mx_quant(x, group_ends=ends, layout=layout, out=out)

    x, ends = inputs(70)
    example, out = (gq.mx_quant(x, group_ends=[5, 6, 70], layout=layout) for _ in range(2))
    torch.export.export(Fill(), (x, ends, example), strict=strict).module()(x, ends, out)
    wanted = gq.mx_quant(x, group_ends=ends, layout=layout)
    assert_same([side.dequantize() for side in out], [side.dequantize() for side in wanted])
    example.col.axis = "row"
    with pytest.raises((ValueError, RuntimeError), match="out has another axis"):
        torch.export.export(Fill(), (x, ends, example), strict=strict)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch cannot save a program with E8M0 tensors")
def test_exported_programs_are_saved_and_loaded():
    module, file = Module(["dual_axis", "glu_mx", "backward", "glu_quant", "pair", "mxfp6"]), io.BytesIO()
    sizes = ({0: torch.export.Dim("rows", min=65)}, None)
    torch.export.save(torch.export.export(module, inputs(70), dynamic_shapes=sizes), file)
    assert_same(torch.export.load(file).module()(*inputs(300)), module(*inputs(300)))


@each_call
def test_opcheck(name):
    x, ends = inputs(70)
    with Recorder() as recorder:
        call_and_dequantize(name, x, ends)
    assert recorder.calls
    for op, args in recorder.calls:
        # opcheck cannot compare 8-bit floats among the inputs, and mx_dequantize also takes them as bytes.
        torch.library.opcheck(
            op, tree_map_only(torch.Tensor, lambda t: t.view(torch.uint8) if t.itemsize == 1 else t, args)
        )


def test_opcheck_of_fake_quant():
    torch.library.opcheck(torch.ops.gatequant.fake_quant.default, (randn(2, 3, 64).requires_grad_(), "nvfp4"))


@each_call
def test_opcheck_with_out(name, monkeypatch):
    x, ends = inputs(70)
    out = call(name, x, ends)
    with Recorder() as recorder:
        call(name, x, ends, out=out)
    monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(raw(a), raw(b)))  # for 8-bit floats
    [(op, args)] = recorder.calls
    torch.library.opcheck(op, args, test_utils=["test_schema", "test_faketensor", "test_autograd_registration"])


@each_call
@pytest.mark.parametrize("rows", [1, 64, 131])
def test_meta_tensors_get_the_real_shapes_and_strides(name, rows):
    x, ends = inputs(rows, 260)
    real, fake = call_and_dequantize(name, x, ends), call_and_dequantize(name, x.to("meta"), ends.to("meta"))
    assert [(t.dtype, t.shape, t.stride()) for t in arrays(fake)] == [
        (t.dtype, t.shape, t.stride()) for t in arrays(real)
    ]


def test_inference_mode():
    x = randn(4, 64)
    with torch.inference_mode():
        assert_same(gq.glu_quant(x, out=poison(gq.glu_quant(x))), gq.glu_quant(x))


def test_the_first_call_of_a_process_may_be_compiled():
    code = """
import gatequant, torch
print(torch.compile(gatequant.glu_quant, fullgraph=True, backend="eager")(torch.ones(3, 8)).data.tolist())
"""
    assert run_python(code) == str([[127] * 4] * 3)
