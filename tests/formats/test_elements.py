import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, f32_to_f4_unpacked, pack_uint4

from trt_quant.formats import FP4, FP8, INT4, INT8


@pytest.mark.parametrize("element", [INT8, INT4, FP8, FP4], ids=lambda element: element.name)
@given(shape=st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_packing_round_trips(element, shape):
    codes = element.round((torch.randn(shape) * element.high).clamp(element.low, element.high))
    payload = element.pack(codes)
    assert payload.numel() == -(-codes.numel() * element.bits // 8)
    assert torch.equal(element.unpack(payload, shape).float(), codes)


def test_int4_puts_the_earlier_code_in_the_low_nibble():
    assert INT4.pack(torch.tensor([1, -2, -8])).tolist() == [0xE1, 0x08]


def test_fp4_rounds_and_packs_as_torchao_does():
    values = torch.arange(-7, 7, 0.125)
    theirs = f32_to_f4_unpacked(values)
    assert torch.equal(FP4.round(values), f4_unpacked_to_f32(theirs))
    assert torch.equal(FP4.pack(FP4.round(values)), pack_uint4(theirs))
