"""Between text and token ids: the tokenizer, chat templates, detokenizing and stop strings."""
