"""OpenAI's API and SGLang's /generate, as adapters over the request path that gRPC uses."""
