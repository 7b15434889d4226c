"""Tensors in, tensors out: each operation in Triton or FlashInfer, beside its plain PyTorch twin."""
