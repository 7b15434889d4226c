"""How the kinds of device differ, as plain data. `Backend` holds one of these, and adds what takes torch."""

from dataclasses import dataclass

_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Allowances:
    """What a rank takes outside any tensor. A start on a GPU logs how the plan compares with the truth."""

    runtime_bytes: int  # the CUDA context, or the process. A real start measures this and the next instead.
    communication_bytes: int = 0
    library_bytes: int = 0  # cuBLAS's workspaces, and kernels that are loaded on first use
    graph_bytes: int = 0  # the driver's copy of one batch size's graphs,
    graph_layer_bytes: int = 0  # which grows by this for each layer
    piece_bytes: int = 0  # and its copy of one piece, which is a graph of about one layer
    segment_bytes: int = 1  # PyTorch rounds large blocks up to this,
    open_segments_bytes: int = 0  # and packs smaller ones into segments that are partly empty


@dataclass(frozen=True)
class DeviceTraits:
    type: str  # as torch names it
    collectives: str  # the library that carries tensors between ranks
    running_requests: int  # the default of --max-running-requests
    prefill_tokens: int  # and of --chunked-prefill-size
    own_memory: bool  # The pool may take all that is left, and more ranks bring more.
    device_graphs: bool  # Its graphs keep memory of their own, and cannot read a tensor on the host.
    triton: bool  # Its kernels are Triton's and FlashInfer's, which compile at first use and can be tuned.
    allowances: Allowances
    idle_flags: tuple[str, tuple[str, ...]]  # why some settings change nothing here, and which


CPU = DeviceTraits(
    type="cpu",
    collectives="gloo",
    running_requests=32,
    prefill_tokens=512,
    own_memory=False,
    device_graphs=False,
    triton=False,
    allowances=Allowances(runtime_bytes=384 * _MIB),
    idle_flags=(
        " on the CPU, which has kernels of its own",
        ("enable_fused_projections", "enable_dependent_launch", "attention_backend", "tuning_table"),
    ),
)
CUDA = DeviceTraits(
    type="cuda",
    collectives="nccl",
    running_requests=256,
    prefill_tokens=8192,
    own_memory=True,
    device_graphs=True,
    triton=True,
    allowances=Allowances(
        runtime_bytes=640 * _MIB,
        communication_bytes=768 * _MIB,
        library_bytes=256 * _MIB,
        graph_bytes=2 * _MIB,
        graph_layer_bytes=128 * _KIB,
        piece_bytes=256 * _KIB,
        segment_bytes=2 * _MIB,
        open_segments_bytes=64 * _MIB,
    ),
    idle_flags=(" on a GPU, which captures real graphs", ("record_cpu_graphs",)),
)
TRAITS = {traits.type: traits for traits in (CPU, CUDA)}
