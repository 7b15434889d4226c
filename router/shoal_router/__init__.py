"""Text in, text out: validation, templates, tokenizing, and the choice of a shard."""
