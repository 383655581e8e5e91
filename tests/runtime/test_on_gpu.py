import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import trt_quant
from tests.helpers.compiled_models import ROWS, Segmented, int8_weights, relabel
from tests.helpers.support import build, decibels, mlp
from tests.runtime.test_inputs import ODD_LAYOUTS, WRONG_INPUTS
from trt_quant import TrtQuantError
from trt_quant.serving.handler import start
from trt_quant.serving.service import Service
from trt_quant.serving.torchserve import RESPONSE_LIMIT, HandlerSettings
from trt_quant.upstream import IS_RTX, torch_tensorrt

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def compiled():
    return build(int8_weights(Segmented().eval()), ROWS, 2.0, target=None, disable_tf32=True)


def assert_right(result, compiled, x):
    assert result["scores"].is_cuda
    assert decibels(compiled.simulate(x, 2.0)["scores"], result["scores"]) > 70


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_any_layout_on_any_device(compiled, layout, device):
    x = ODD_LAYOUTS[layout](device=device)
    assert_right(compiled(x, 2.0), compiled, x)


@pytest.mark.parametrize("message", WRONG_INPUTS)
def test_a_refused_input_harms_nothing(compiled, message):
    with pytest.raises(TrtQuantError, match=message):
        compiled(WRONG_INPUTS[message](), 2.0)
    x = torch.randn(2, 32)
    assert_right(compiled(x, 2.0), compiled, x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_runs_on_the_gpu_of_its_input(compiled):
    x = torch.randn(2, 32, device="cuda:1")
    assert compiled(x, 2.0)["scores"].device == x.device
    assert_right(compiled(x, 2.0), compiled, x)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_get_their_own_results(compiled, own_streams):
    def call(x):
        stream = torch.cuda.Stream() if own_streams else torch.cuda.current_stream()
        with torch.cuda.stream(stream):
            result = compiled(x, 2.0)
        stream.synchronize()
        return result

    inputs = [torch.randn(1 + n % 8, 32) for n in range(128)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, list(pool.map(call, inputs)), strict=True):
            assert_right(result, compiled, x)


def test_cuda_graphs(compiled):
    inputs = [torch.randn(rows, 32, device="cuda") for rows in (4, 4, 4, 2, 4)]
    with torch_tensorrt.runtime.enable_cudagraphs(compiled) as graphed:
        results = [graphed(x, 2.0) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        assert_right(result, compiled, x)


@pytest.mark.skipif(not IS_RTX, reason="only TensorRT-RTX has a runtime cache")
def test_the_runtime_cache(compiled, tmp_path):
    stock, x = compiled.to_torch_tensorrt(), torch.randn(4, 32, device="cuda")
    with torch_tensorrt.runtime.runtime_cache(stock, str(tmp_path / "kernels.cache")):
        assert_right(stock(x, 2.0), compiled, x)
    assert (tmp_path / "kernels.cache").stat().st_size > 0


def test_a_loaded_file_runs_unless_it_is_for_another_gpu(compiled, tmp_path):
    path, x = tmp_path / "m.trtq", torch.randn(5, 32)
    compiled.save(path)
    assert_right(trt_quant.load(path)(x, 2.0), compiled, x)
    with pytest.raises(TrtQuantError, match=r"m\.trtq: .*sm990.*Compile the model again with target="):
        trt_quant.load(relabel(path, architectures=[990]))(x, 2.0)


def test_torch_tensorrt_saves_the_stock_module(tmp_path):
    compiled = build(int8_weights(Segmented().eval()), ROWS, target=None, disable_tf32=True)
    rows = torch_tensorrt.Input(min_shape=(1, 32), opt_shape=(4, 32), max_shape=(8, 32))
    torch_tensorrt.save(compiled.to_torch_tensorrt(), str(tmp_path / "m.pt2"), arg_inputs=[rows])
    x = torch.randn(7, 32, device="cuda")
    result = torch.export.load(tmp_path / "m.pt2").module()(x)
    assert decibels(compiled.simulate(x)["scores"], result["scores"]) > 70


def test_torch_compile():
    model, x = int8_weights(Segmented().eval()).cuda(), torch.randn(4, 32, device="cuda")
    result = torch.compile(model, backend="trt_quant", options={"disable_tf32": True})(x)
    assert decibels(model(x)["scores"], result["scores"]) > 70


def test_a_server_runs_the_plan(tmp_path):
    model, inputs = int8_weights(mlp(32, 8)), [torch.randn(rows, 32) for rows in (1, 3)]
    build(model, ROWS, target=None, disable_tf32=True).save(tmp_path / "m.trtq")
    service = Service(start(HandlerSettings(engine="m.trtq"), tmp_path), False, RESPONSE_LIMIT)
    for x, answer in zip(inputs, service.answer([x.tolist() for x in inputs]), strict=True):
        assert (answer.status, answer.batch) == (200, 2)
        assert decibels(model(x), torch.tensor(json.loads(answer.body))) > 70
