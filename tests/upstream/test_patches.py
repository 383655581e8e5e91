"""Each patch of another library is still needed, and is undone afterwards.

A test named `..._is_still_needed` runs the library without the patch. When it fails, delete the patch.
"""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from tests.helpers.support import Function, build
from trt_quant.signature.structure import flatten_with_paths
from trt_quant.upstream import torch_patches, torch_tensorrt, transformers_patches
from trt_quant.upstream.building import listening
from trt_quant.upstream.modelopt_patches import eager_numbers


def symbolic_size():
    shape_env = ShapeEnv()
    return shape_env, FakeTensorMode(shape_env=shape_env).from_tensor(torch.ones(5), static_shapes=False)


def test_only_layout_guards_is_still_needed():
    """torch can ignore all guards or refuse all, but a decomposition's questions about strides must pass."""
    shape_env, fake = symbolic_size()
    with shape_env.suppress_guards():
        assert bool(fake.shape[0] > 3)
    shape_env, fake = symbolic_size()
    with torch_patches.only_layout_guards(shape_env), pytest.raises(RuntimeError, match="depends on whether"):
        bool(fake.shape[0] > 3)
    assert "_check_frozen" not in vars(shape_env)


def test_tracing_no_modules_is_still_needed_and_undone():
    call, seen = nn.Module.__call__, []

    def trace():
        make_fx(lambda _: seen.append(nn.Module.__call__ is call))(torch.ones(1))

    with torch_patches.tracing_no_modules(), ThreadPoolExecutor(1) as other:
        trace()
        other.submit(trace).result()
    trace()
    assert seen == [True, False, False]


def test_on_specialization_is_still_needed():
    went_on = []

    def forward(_, x):
        x = x + torch.ones(4)
        went_on.append(True)
        return x

    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(Function(forward), (torch.ones(4),), dynamic_shapes=[({0: Dim("n")},)])
    assert went_on


def test_on_specialization_is_undone():
    (shape_env, fake), seen = symbolic_size(), []
    with torch_patches.on_specialization(shape_env, lambda _, value: seen.append(value)):
        torch._check(fake.shape[0] == 5)
    assert (set(seen), "_set_replacement" in vars(shape_env)) == ({5}, False)


def exporting_here_and_elsewhere():
    with ThreadPoolExecutor(1) as pool:
        return torch.compiler.is_exporting(), pool.submit(torch.compiler.is_exporting).result()


def test_pretending_to_export_is_still_needed():
    seen = []
    torch.export.export(
        Function(lambda _, x: seen.append(exporting_here_and_elsewhere()) or x + 1), (torch.ones(1),)
    )
    assert seen == [(True, True)]


def test_pretending_to_export_holds_for_one_thread_and_is_undone():
    with torch_patches.pretending_to_export():
        assert exporting_here_and_elsewhere() == (True, False)
    assert exporting_here_and_elsewhere() == (False, False)


class Keyless:
    def __init__(self, x):
        self.x = x


pytree.register_pytree_node(Keyless, lambda box: ([box.x], None), lambda items, _: Keyless(*items))


def test_keyed_pytrees_is_still_needed_and_undone():
    model, box = Function(lambda _, box: box.x + 1), Keyless(torch.ones(2))
    with torch_patches.keyed_pytrees():
        torch.export.export(model, (box,))
    assert [pytree.keystr(path) for path, _ in flatten_with_paths({"a": box})] == ["['a'][0]"]
    with pytest.raises(ValueError, match="flatten_with_keys_fn"):
        torch.export.export(model, (box,))


def test_keyed_pytrees_holds_while_a_model_is_retraced():
    def forward(_, box):
        y = box.x + 1
        y[:1] *= 2
        return y

    compiled = build(Function(forward), Keyless(torch.ones(2)))
    assert compiled.simulate(Keyless(torch.ones(2))).tolist() == [4, 2]


def test_the_fake_gru_cell_is_still_needed():
    # We register ours only where torch has none.
    assert torch._library.simple_registry.singleton.find("aten::_thnn_fused_gru_cell").fake_impl.kernel


def test_reading_the_call_stack_for_qat_is_still_needed():
    """torchao calls a quantizer in the same way for training and for calibration."""
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import Quantizer

    calls = []

    class Spy(Quantizer):
        def annotate(self, model, *more, **options):
            calls.append(
                (more, options, dict(vars(self)), sorted(model.meta), torch_patches.is_preparing_qat())
            )

        def validate(self, model):
            pass

    for prepare in (quantize_pt2e.prepare_pt2e, quantize_pt2e.prepare_qat_pt2e):
        prepare(torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),)).module(), Spy())
    assert calls[0][:-1] == calls[1][:-1]
    assert [call[-1] for call in calls] == [False, True]


def test_masks_from_is_still_needed():
    """Under a registered name of our own, GPT-2 would no longer run its eager attention."""
    source = inspect.getsource(transformers.models.gpt2.modeling_gpt2.GPT2Attention.forward)
    assert '_attn_implementation == "eager"' in source


def test_masks_from_holds_for_one_thread_and_is_undone():
    def mask():
        return ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](batch_size=1, q_length=2, kv_length=2)

    before = dict(ALL_MASK_ATTENTION_FUNCTIONS)
    with transformers_patches.masks_from(lambda *_, **__: "ours"), ThreadPoolExecutor(1) as pool:
        assert (mask(), pool.submit(mask).result()) == ("ours", None)
    assert dict(ALL_MASK_ATTENTION_FUNCTIONS) == before


def test_padding_without_branches_is_still_needed_and_undone():
    config = transformers.SwinConfig(depths=[1], num_heads=[1], embed_dim=8)
    patches = transformers.SwinModel(config).embeddings.patch_embeddings

    def padded_width():
        model = Function(lambda m, x: m.patches.maybe_pad(x, *x.shape[2:]), patches=patches)
        program = torch.export.export(model, (torch.ones(1, 3, 8, 8),), dynamic_shapes=[({3: Dim.AUTO},)])
        return program.module(check_guards=False)(torch.ones(1, 3, 8, 9)).shape[3]

    with transformers_patches.padding_without_branches(patches):
        assert padded_width() == 12
    assert padded_width() == 9


def test_eager_numbers_is_still_needed_and_undone():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.quantization.utils import export_torch_mode

    x = torch.randn(3, 2, 8)
    model = mtq.quantize(nn.Sequential(nn.LSTM(8, 8)).eval(), mtq.INT8_DEFAULT_CFG, lambda model: model(x))
    eager = model(x)[0]
    with export_torch_mode():
        with eager_numbers():
            torch.testing.assert_close(model(x)[0], eager, rtol=0, atol=1e-6)
        assert not torch.allclose(model(x)[0], eager, rtol=0, atol=1e-4)


def test_listening_to_the_builder_is_still_needed_and_undone():
    """The builder gets one logger for the whole process, which we can't replace through a setting."""
    logger = torch_tensorrt.logging.TRT_LOGGER
    interpreter = torch_tensorrt.dynamo.conversion.TRTInterpreter
    assert "logger" not in inspect.signature(interpreter).parameters
    with listening():
        assert "log" in vars(logger)
    assert "log" not in vars(logger)


@pytest.mark.slow
def test_keeping_warnings_shown_is_still_needed_and_undone():
    script = """
import sys, warnings
before = warnings.showwarning
if sys.argv[1] == "patched":
    import trt_quant.upstream.loading
else:
    import torch
    torch.cuda.get_device_capability, torch.cuda.current_device = lambda device=None: (0, 0), lambda: 0
    import torch_tensorrt
print(warnings.showwarning is before)
"""
    outputs = [
        subprocess.check_output([sys.executable, "-c", script, how], text=True) for how in ("bare", "patched")
    ]
    assert [output.split()[-1] for output in outputs] == ["False", "True"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the patch applies only without a GPU")
@pytest.mark.skipif(not torch_tensorrt.__version__.startswith("2.14"), reason="it is for the oldest release")
def test_answering_gpu_queries_is_still_needed_and_undone():
    result = subprocess.run([sys.executable, "-c", "import torch_tensorrt"], capture_output=True, text=True)
    assert "NVIDIA driver" in result.stderr.splitlines()[-1]
    assert torch.cuda.current_device.__module__ == torch.cuda.get_device_capability.__module__ == "torch.cuda"
