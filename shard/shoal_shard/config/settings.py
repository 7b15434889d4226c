"""The engine's flags."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Annotated, Literal, Self, get_args

from shoal_shard.config.drafts import Algorithm, DraftShape, shape_drafts
from shoal_shard.config.sizes import parse_free_memory

# Flags that are accepted where they have no effect: why, and which.
_NEVER_USED = ": where measured, Shoal's own kernels were as fast", ("enable_torch_compile", "torch_compile_max_bs")
_GPU_ONLY = (
    " on the CPU, which has kernels of its own",
    ("enable_fused_projections", "enable_dependent_launch", "attention_backend", "tuning_table"),
)
_CPU_ONLY = " on a GPU, which captures real graphs", ("record_cpu_graphs",)

Op = Literal["norm", "swiglu", "rope", "attention", "linear", "norm-linear", "routing", "experts", "ngram", "sampling"]
_READ_ON_THE_HOST = "attention", "experts", "ngram", "sampling"  # in their plain forms
# What `shoal tune` may turn on. Each has an --enable flag and a --disable flag, which both beat its table.
Option = Literal["fused-projections", "dependent-launch", "piecewise-cuda-graph"]
OPTIONS: tuple[Option, ...] = get_args(Option)


def enabling(option: Option) -> str:
    """The name of the setting that turns it on."""
    return f"enable_{option.replace('-', '_')}"


@dataclass(frozen=True)
class EngineSettings:
    model_path: Annotated[str, "A folder or hub name with config.json and safetensors weights.", "--model"]
    revision: Annotated[str | None, "The branch, tag or commit of a hub model."] = None
    served_model_name: Annotated[str | None, "The name that clients use. Default: the model path."] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], "`dummy` makes random weights from config.json alone."
    ] = "auto"
    trust_remote_code: Annotated[
        bool, "Accepted so that existing scripts work. Shoal never runs a checkpoint's code, with or without it."
    ] = False
    device: Annotated[Literal["auto", "cpu", "cuda"], "`auto` takes a GPU where there is one."] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        "The type of weights, activations and KV. `auto` is the checkpoint's on a GPU. On the CPU it is float32, "
        "or on one node bfloat16 where both the checkpoint and the processor have it.",
    ] = "auto"
    quantization: Annotated[
        Literal["gptq", "gptq_marlin", "awq", "awq_marlin", "fp8"] | None,
        "Default: the checkpoint's, which this must not contradict. `fp8` also quantizes plain weights as they load.",
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"], "`auto` is --dtype. Both others take one byte a value, at some accuracy."
    ] = "auto"
    tp: Annotated[int, "Ranks that the model is split over.", "--tp-size", "--tensor-parallel-size"] = 1
    dp: Annotated[
        int,
        "Shards. With --enable-dp-attention they divide the --tp ranks; without, each is a replica of --tp ranks.",
        "--dp-size",
        "--data-parallel-size",
    ] = 1
    enable_dp_attention: Annotated[
        bool, "Give each of --dp shards its own requests and KV pool, while the MLPs and experts span all ranks."
    ] = False
    ep_size: Annotated[
        int,
        "Deal a layer's experts out to this many teams of ranks; a divisor of --tp. Each team splits its own by width.",
        "--ep",
        "--expert-parallel-size",
    ] = 1
    nnodes: Annotated[int, "Machines that the ranks are spread over, evenly. Run the same command on each."] = 1
    node_rank: Annotated[int, "This machine's number, from 0."] = 0
    dist_init_addr: Annotated[str | None, "HOST:PORT on node 0 where the nodes meet.", "--nccl-init-addr"] = None
    advertise_host: Annotated[
        str | None, "This node's address for the other nodes. Default: the one that reaches --dist-init-addr."
    ] = None
    dist_timeout: Annotated[float, "Seconds to wait for every node to arrive."] = 300
    ranks_per_gpu: Annotated[int, "Put this many ranks on each GPU. Slow; for testing NCCL on one card."] = 1
    enable_p2p_check: Annotated[
        bool, "If a test copy between two GPUs fails, carry on as with --disable-p2p. Without it, the start is refused."
    ] = False
    disable_p2p: Annotated[bool, "Make NCCL go through host memory, and skip the test copies between GPUs."] = False

    context_length: Annotated[
        int | None, "The most tokens in one request. Default: the model's, shortened if the pool is smaller."
    ] = None
    max_total_tokens: Annotated[int | None, "The most tokens in the KV pool. Default: what memory allows."] = None
    mem_fraction_static: Annotated[float, "The share of each rank's free memory that Shoal may use."] = 0.9
    free_memory: Annotated[
        str | None,
        "The most that counts as free on a rank once its CUDA context exists: one size or one per rank, as in "
        "33063MiB,43604MiB. `shoal plan` then plans for GPUs that are not here.",
    ] = None
    max_running_requests: Annotated[
        int | None, "The most requests in one step. Default: 256 on a GPU, 32 on the CPU.", "--max-num-reqs"
    ] = None
    max_queued_requests: Annotated[int, "The most requests that may wait; more are refused at once."] = 4096
    chunked_prefill_size: Annotated[
        int | None, "The most prompt tokens in one step. Default: 8192 on a GPU, 512 on the CPU; -1 is the context."
    ] = None
    page_size: Annotated[int, "Tokens in one page of the KV pool; a power of two."] = 16
    disable_radix_cache: Annotated[bool, "Do not reuse the KV of shared prefixes.", "--disable-radix"] = False

    disable_cuda_graph: Annotated[bool, "Run decode steps kernel by kernel."] = False
    cuda_graph_bs: Annotated[tuple[int, ...], "The batch sizes to capture. Default: 1, 2, 4, 8 and on in steps."] = ()
    cuda_graph_max_bs: Annotated[int | None, "The largest batch size to capture. Default: 512."] = None
    enable_piecewise_cuda_graph: Annotated[
        bool | None, "Capture steps that hold prefill too. Default: only where `shoal tune` found it faster."
    ] = None
    disable_piecewise_cuda_graph: Annotated[bool, "Leave that off, whatever `shoal tune` found."] = False
    piecewise_cuda_graph_max_tokens: Annotated[
        int | None, "The most tokens in a step that --enable-piecewise-cuda-graph captures. Default: 1024, for a pod."
    ] = None
    record_cpu_graphs: Annotated[
        bool, "On the CPU, record each captured step once and replay it, as a GPU would. For testing."
    ] = False
    disable_overlap_schedule: Annotated[bool, "Read each step's tokens before enqueueing the next step."] = False
    plain_kernels: Annotated[bool, "Use the plain PyTorch kernels, not Triton and FlashInfer, or C on the CPU."] = False
    plain_ops: Annotated[tuple[Op, ...], "Use the plain PyTorch kernels for these operations alone."] = ()
    attention_backend: Annotated[
        Literal["triton", "flashinfer"] | None,
        "On a GPU, the library for attention outside graphs; `flashinfer` may take minutes to build at first. "
        "Default: Triton, except where `shoal tune` found FlashInfer faster.",
    ] = None
    enable_fused_projections: Annotated[
        bool | None,
        "On a GPU, use Shoal's own product for small batches, with the norm before it and SwiGLU after it fused in. "
        "Default: only where `shoal tune` found it faster.",
    ] = None
    disable_fused_projections: Annotated[bool, "Leave that off, whatever `shoal tune` found."] = False
    enable_dependent_launch: Annotated[
        bool | None,
        "On Hopper and later, let each kernel start while the one before it finishes. "
        "Default: only where `shoal tune` found it faster.",
    ] = None
    disable_dependent_launch: Annotated[bool, "Leave that off, whatever `shoal tune` found."] = False
    tuning_table: Annotated[
        str | None,
        "The file that `shoal tune` writes and node 0 reads. Default: one in the cache for this card and model.",
    ] = None
    disable_tuning_table: Annotated[bool, "Read no table, so that rules and flags alone choose the kernels."] = False
    profile_dir: Annotated[
        str | None, "Write a trace of --profile-steps steps here for each rank, from its first request on."
    ] = None
    profile_steps: Annotated[int | None, "How many steps --profile-dir records. Default: 8."] = None
    enable_torch_compile: Annotated[bool, "Accepted, and changes nothing: Shoal runs its own kernels."] = False
    torch_compile_max_bs: Annotated[int | None, "Accepted, and changes nothing."] = None

    speculative_algorithm: Annotated[
        Algorithm | None,
        "Where drafts come from: DeepSeek's own draft layer, a smaller model, or the request's earlier tokens.",
        "--speculative-algo",
    ] = None
    speculative_draft_model_path: Annotated[
        str | None,
        "The smaller model for STANDALONE, or for NEXTN a folder with the exported layer.",
        "--speculative-draft",
        "--speculative-draft-model",
    ] = None
    speculative_num_steps: Annotated[int | None, "How many tokens ahead drafts go. Default: 3."] = None
    speculative_eagle_topk: Annotated[int | None, "Alternatives for each draft: 1, the default, makes a chain."] = None
    speculative_num_draft_tokens: Annotated[
        int | None, "Tokens verified in one pass, the last real one included. Default: the steps plus the top-k."
    ] = None

    watchdog_timeout: Annotated[
        float | None,
        "Seconds after which a rank that makes no progress is declared stuck. "
        "Default: 30, or three times the slowest warm-up step if that is longer.",
    ] = None
    startup_timeout: Annotated[float, "Seconds that start-up may go without any progress."] = 900
    drain_timeout: Annotated[float, "Seconds that open requests get to finish after SIGTERM."] = 30

    def __post_init__(self) -> None:
        for name, least in (
            ("tp", 1),
            ("dp", 1),
            ("speculative_num_steps", 1),
            ("speculative_eagle_topk", 1),
            ("speculative_num_draft_tokens", 2),
            ("ep_size", 1),
            ("nnodes", 1),
            ("node_rank", 0),
            ("dist_timeout", 1),
            ("ranks_per_gpu", 1),
            ("context_length", 2),
            ("max_total_tokens", 2),
            ("max_running_requests", 1),
            ("max_queued_requests", 0),
            ("page_size", 1),
            ("cuda_graph_max_bs", 1),
            ("piecewise_cuda_graph_max_tokens", 1),
            ("profile_steps", 1),
            ("watchdog_timeout", 1),
            ("startup_timeout", 1),
            ("drain_timeout", 0),
        ):
            value = getattr(self, name)
            if value is not None and not value >= least:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
        if not self.model_path.strip():
            raise ValueError("--model-path is empty; give a folder or a hub name")
        if not 0 < self.mem_fraction_static <= 1:
            raise ValueError(f"--mem-fraction-static must be above 0 and at most 1, got {self.mem_fraction_static}")
        if self.page_size & (self.page_size - 1):
            raise ValueError(f"--page-size must be a power of two, got {self.page_size}")
        if (chunk := self.chunked_prefill_size) is not None and chunk < 1 and chunk != -1:
            raise ValueError(f"--chunked-prefill-size must be at least 1, or -1 for no chunking, got {chunk}")
        if any(size < 1 for size in self.cuda_graph_bs):
            raise ValueError(f"--cuda-graph-bs must be at least 1, got {min(self.cuda_graph_bs)}")
        if self.cuda_graph_max_bs and max(self.cuda_graph_bs, default=0) > self.cuda_graph_max_bs:
            raise ValueError(
                f"--cuda-graph-bs lists {max(self.cuda_graph_bs)}, above --cuda-graph-max-bs {self.cuda_graph_max_bs}"
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank must be below --nnodes {self.nnodes}, got {self.node_rank}")
        if self.ranks % self.nnodes:
            raise ValueError(f"{self.ranks} ranks cannot be spread evenly over --nnodes {self.nnodes}")
        if self.tp % self.ep_size:
            sizes = ", ".join(str(size) for size in range(1, self.tp + 1) if self.tp % size == 0)
            raise ValueError(f"--ep-size {self.ep_size} must divide --tp {self.tp}: use one of {sizes}")
        if self.tp % self.pod_shards:
            raise ValueError(f"With --enable-dp-attention, --dp {self.dp} must divide --tp {self.tp}")
        if (self.max_running_requests or self.pod_shards) < self.pod_shards:
            raise ValueError(f"--max-running-requests is shared by the pod, so it must be at least --dp {self.dp}")
        if self.replicas > 1 and self.nnodes > 1:
            raise ValueError(
                f"--dp {self.dp} without --enable-dp-attention makes replicas, which stay on one node. "
                "Start each replica as a launch of its own, and put a router in front of them."
            )
        if self.nnodes > 1:
            self.meeting_point()
        if self.free_memory is not None:
            parse_free_memory(self.free_memory, self.ranks)
        if self.piecewise_cuda_graph_max_tokens and not self.enable_piecewise_cuda_graph:
            raise ValueError("--piecewise-cuda-graph-max-tokens has no effect without --enable-piecewise-cuda-graph")
        if self.enable_piecewise_cuda_graph and self.disable_cuda_graph:
            raise ValueError("--enable-piecewise-cuda-graph contradicts --disable-cuda-graph; leave one of them out")
        if self.profile_dir == "":
            raise ValueError("--profile-dir is empty; give a folder, or leave the flag out")
        if self.profile_steps and not self.profile_dir:
            raise ValueError("--profile-steps has no effect without --profile-dir")
        self._check_kernels()
        self._check_speculation()

    def _check_kernels(self) -> None:
        if self.plain_kernels and (self.enable_fused_projections or self.enable_dependent_launch):
            raise ValueError("--plain-kernels has no fused projections or dependent launch; leave out one or the other")
        for option in OPTIONS:
            if self.wish(option) is False and getattr(self, enabling(option)):
                raise ValueError(f"--enable-{option} contradicts --disable-{option}; leave one of them out")
        if self.attention_backend and (self.plain_kernels or "attention" in self.plain_ops):
            plain = "--plain-kernels" if self.plain_kernels else "--plain-ops attention"
            raise ValueError(f"--attention-backend contradicts {plain}; leave one of them out")
        if self.tuning_table == "":
            raise ValueError("--tuning-table is empty; give a file, or leave the flag out")
        if self.tuning_table and (self.disable_tuning_table or self.plain_kernels):
            other = "--plain-kernels" if self.plain_kernels else "--disable-tuning-table"
            raise ValueError(f"--tuning-table contradicts {other}; leave one of them out")

    def _check_speculation(self) -> None:
        if self.drafts is None:
            for name, value in vars(self).items():
                if name.startswith("speculative_") and value is not None:
                    raise ValueError(f"--{name.replace('_', '-')} has no effect without --speculative-algorithm")
        if self.speculative_algorithm == "STANDALONE" and not self.speculative_draft_model_path:
            raise ValueError("--speculative-algorithm STANDALONE needs --speculative-draft-model-path")
        if self.speculative_algorithm == "NGRAM" and self.speculative_draft_model_path:
            raise ValueError("--speculative-algorithm NGRAM uses no model, so leave out --speculative-draft-model-path")

    def idle_flags(self, *, on_gpu: bool) -> list[str]:
        """A line for each group of flags that were given and change nothing, so that none is ignored in silence."""
        notes = []
        for reason, names in _NEVER_USED, _CPU_ONLY if on_gpu else _GPU_ONLY:
            if flags := [f"--{name.replace('_', '-')}" for name in names if getattr(self, name)]:
                notes.append(f"{' and '.join(flags)} {'change' if flags[1:] else 'changes'} nothing{reason}.")
        return notes

    def wish(self, option: Option) -> bool | None:
        """What the flags say of an option. None leaves it to the tuning table."""
        enabled: bool | None = getattr(self, enabling(option))
        return False if getattr(self, f"disable_{option.replace('-', '_')}") else enabled

    @property
    def host_reading_flag(self) -> str | None:
        """The flag, if any, that picks kernels which read tensors on the host. A CUDA graph cannot hold those."""
        ops = [op for op in _READ_ON_THE_HOST if op in self.plain_ops]
        return "--plain-kernels" if self.plain_kernels else f"--plain-ops {' '.join(ops)}" if ops else None

    @property
    def drafts(self) -> DraftShape | None:
        sizes = self.speculative_num_steps, self.speculative_eagle_topk, self.speculative_num_draft_tokens
        return self.speculative_algorithm and shape_drafts(self.speculative_algorithm, *sizes)

    def shard_requests(self, shard: int) -> int | None:
        """One shard's part of --max-running-requests."""
        return self.max_running_requests and len(range(shard, self.max_running_requests, self.pod_shards))

    @property
    def ranks(self) -> int:
        """Of one launch: a shard or a pod. Each replica is a launch of its own."""
        return self.tp

    @property
    def pod_shards(self) -> int:
        return self.dp if self.enable_dp_attention else 1

    @property
    def replicas(self) -> int:
        return self.dp // self.pod_shards

    @property
    def shard_ranks(self) -> int:
        return self.tp // self.pod_shards

    @property
    def local_ranks(self) -> range:
        each = self.ranks // self.nnodes
        return range(self.node_rank * each, (self.node_rank + 1) * each)

    def meeting_point(self) -> tuple[str, int]:
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"--nnodes {self.nnodes} needs --dist-init-addr HOST:PORT, got {self.dist_init_addr!r}")
        return host.strip("[]"), int(port)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        for name, value in fields.items():
            if isinstance(value, list):
                fields[name] = tuple(value)
        return cls(**fields)
