"""A stand-in for a router whose answers a test writes, for testing the commands that talk to one."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from shoal.transport import SERVER_OPTIONS
from shoal.v1 import common_pb2, inference_pb2, inference_pb2_grpc


class ScriptedRouter(inference_pb2_grpc.InferenceServiceServicer):
    """`answer(request, context)` yields the responses to Generate, and `requests` records what was asked."""

    def __init__(self, answer=None):
        self.answer = answer
        self.requests = []
        model = common_pb2.ModelInfo(name="scripted", vocab_size=300, context_length=8192)
        self.info = inference_pb2.GetModelInfoResponse(model=model, has_tokenizer=True, has_chat_template=True)
        self.status = inference_pb2.GetStatusResponse(version="1.2.3")

    def Generate(self, request, context):
        self.requests.append(request)
        yield from self.answer(request, context)

    def GetModelInfo(self, request, context):
        return self.info

    def GetStatus(self, request, context):
        return self.status


@contextmanager
def listening(servicer, register=inference_pb2_grpc.add_InferenceServiceServicer_to_server):
    """Serves on loopback, and yields the address."""
    with ThreadPoolExecutor(16) as threads:
        server = grpc.server(threads, options=SERVER_OPTIONS)
        register(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


@contextmanager
def refusing():
    """Yields a loopback address that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
