"""The OpenAI-compatible API, as an adapter over the request path that gRPC uses."""
