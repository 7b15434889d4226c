"""The PTX that the int4 product writes inline."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
raised_nibbles = pytest.importorskip("shoal_kernels.linear.int4").raised_nibbles


@triton.jit
def raise_all(words, out, NIBBLE: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, raised_nibbles(tl.load(words + places), NIBBLE, out.dtype.element_ty))


@pytest.mark.parametrize(("dtype", "base"), [(torch.float16, 1024), (torch.bfloat16, 128)])
@pytest.mark.parametrize("nibble", range(4))
def test_every_word_gives_its_nibble_in_either_half_of_a_register(device, dtype, base, nibble):
    words = torch.arange(2**16, device=device)
    words = torch.stack([words, 2**16 - 1 - words], 1).flatten()  # A bit that leaked from the other half would differ.
    out = torch.empty_like(words, dtype=dtype)
    compiled = raise_all[(len(words) // 1024,)](words.short(), out, nibble, 1024)
    assert torch.equal(out.long(), base + words // 16**nibble % 16)
    assert "lop3" in compiled.asm["ttir"]
