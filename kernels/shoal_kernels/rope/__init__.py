"""QK-norm, rotary embedding and the write of keys and values into their pages."""
