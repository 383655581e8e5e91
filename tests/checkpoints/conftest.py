import shutil

import pytest
import torch

from tests.helpers.checkpoint_producers import export_with_modelopt, quantize_with_modelopt
from tests.helpers.checkpoints import IDS, packed_weights, tiny
from trt_quant import from_pretrained


@pytest.fixture(scope="session")
def _fp8_export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt-fp8")
    export_with_modelopt(quantize_with_modelopt(tiny(), "FP8_DEFAULT_CFG"), folder)
    return folder


@pytest.fixture
def fp8_folder(_fp8_export, tmp_path):
    """A ModelOpt FP8 export that the test may change."""
    return shutil.copytree(_fp8_export, tmp_path / "checkpoint")


@pytest.fixture
def assert_saves_again(tmp_path_factory):
    def check(loaded):
        loaded.save_pretrained(folder := tmp_path_factory.mktemp("again"))
        again = from_pretrained(folder)
        assert packed_weights(again).keys() == packed_weights(loaded).keys()
        # compressed-tensors stores the reciprocal of NVFP4's global scale, which may change its last bit.
        torch.testing.assert_close(again(IDS % 8).logits, loaded(IDS % 8).logits)

    return check
