"""Triton's interpreter runs the kernel on a CPU."""

import importlib

import pytest
import torch

from salicache import packing


@pytest.fixture(scope="module")
def kernel():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        pytest.importorskip("triton")
        yield importlib.import_module("salicache.unpack_kernel")


@pytest.mark.parametrize("bits", [8, 6, 4])
@pytest.mark.parametrize(("tokens", "channels"), [(1, 8), (70, 64), (131, 80)])
def test_the_kernel_unpacks_as_torch_does_and_writes_nowhere_else(kernel, bits, tokens, channels):
    states = torch.randn(2, 2, 3, tokens, channels, generator=torch.Generator().manual_seed(tokens))
    block = packing.pack(states, bits).map(lambda tensor: tensor[:, [1, 0, 1]])
    fused, plain = (torch.full((2, 3, 3, tokens + 7, channels), 9.0) for _ in range(2))
    kernel.unpack(block.codes, *block.ranges, bits, fused[..., 2:-5, :])
    packing.unpack_in_torch(block, plain[..., 2:-5, :])
    torch.testing.assert_close(fused, plain)


def test_a_failing_kernel_warns_once_and_is_not_tried_again(kernel, monkeypatch):
    calls = []

    def broken(*arguments):
        calls.append(arguments)
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernel, "unpack", broken)
    states, attempt = torch.ones(2, 1, 1, 3, 8), packing._Kernel()
    with pytest.warns(UserWarning, match="C compiler") as caught:
        assert not any(attempt.ran(packing.pack(states, 8), states) for _ in range(3))
    assert len(calls) == len(caught) == 1
