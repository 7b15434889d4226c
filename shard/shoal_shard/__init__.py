"""Tokens in, tokens out: one tensor-parallel group with its scheduler and KV pool."""
