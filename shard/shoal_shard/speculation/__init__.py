"""Drafts: cheap guesses at the next tokens, which the target then checks in one pass."""
