"""What --tool-call-parser takes. The flags read this, so it imports nothing."""

# By the names that SGLang and vLLM have for them.
TOOL_CALL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), "hermes"),
    **dict.fromkeys(("llama3", "llama3_json"), "llama3"),
    "mistral": "mistral",
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), "deepseekv3"),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), "deepseekv31"),
}
