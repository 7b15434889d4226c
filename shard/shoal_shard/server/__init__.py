"""The supervisor: it starts and watches the ranks, and answers gRPC for them. It holds no device."""
