"""Between text and token ids: the tokenizer, chat templates, detokenizing, stop strings, reasoning and tool calls."""
