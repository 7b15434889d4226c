"""FlashInfer's wrappers, which take just the arguments that the real ones do, and attend as its documents say."""

import inspect

import torch

from tests.support.card.device import Cards
from tests.support.card.faults import CardFault

_PLAN_BYTES = 8 * 2**20
# Anything else that is given would change the result on a card, and not here.
_UNDERSTOOD = {
    "self",
    "float_workspace_buffer",
    "kv_layout",
    "backend",
    "use_tensor_cores",
    "q",
    "paged_kv_cache",
    "out",
}
_UNDERSTOOD |= {"qo_indptr", "indptr", "indices", "last_page_len", "num_qo_heads", "num_kv_heads", "head_dim"}
_UNDERSTOOD |= {"page_size", "causal", "sm_scale", "window_left", "q_data_type", "kv_data_type", "disable_split_kv"}


def stand_ins(library):
    names = "BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"
    return {name: type(name, (_Wrapper,), {"real": getattr(library, name)}) for name in names}


def _require(condition, rule):
    if not condition:
        raise CardFault(f"FlashInfer needs {rule}")


class _Wrapper:
    real = None

    def _bind(self, method, arguments, options):
        """By one name for each thing, since the two wrappers differ."""
        call = inspect.signature(getattr(self.real, method)).bind(self, *arguments, **options)
        if method == "plan" and "deprecated_positional_args" in call.arguments:
            raise CardFault("FlashInfer warns of options that are given by position")
        given = {_plain_name(name): value for name, value in call.arguments.items()}
        given |= given.pop("kwargs", {})
        if unknown := given.keys() - _UNDERSTOOD:
            raise NotImplementedError(f"the simulated FlashInfer does not know {sorted(unknown)}")
        return given

    def __init__(self, *arguments, **options):
        given = self._bind("__init__", arguments, options)
        scratch = given["float_workspace_buffer"]
        _require(scratch.is_cuda and given.get("kv_layout", "NHD") == "NHD", "its scratch on the card, and NHD here")
        self._plan_on_host = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        self._plan_on_card = torch.empty(_PLAN_BYTES // 4, dtype=torch.int32, device=scratch.device)

    def plan(self, *arguments, **options):
        Cards.active.refuse_in_capture("FlashInfer's plan")
        self._plan = plan = self._bind("plan", arguments, options)
        lists = [plan[name] for name in ("qo_indptr", "indptr", "indices", "last_page_len") if name in plan]
        _require(all(each.dtype == torch.int32 and each.dim() == 1 for each in lists), "lists of int32")
        page_starts, last_lengths = plan["indptr"].tolist(), plan["last_page_len"].tolist()
        query_starts = plan["qo_indptr"].tolist() if "qo_indptr" in plan else range(len(page_starts))
        _require(all(0 < each <= plan["page_size"] for each in last_lengths), "last pages that are not empty")
        _require(len(query_starts) == len(page_starts) == len(last_lengths) + 1, "lists of one batch size")
        pages = plan["indices"].to(self._plan_on_card.device, non_blocking=True)
        self._requests = [
            (slice(*query_starts[at : at + 2]), pages[slice(*page_starts[at : at + 2])], plan["page_size"] - last)
            for at, last in enumerate(last_lengths)
        ]
        # As in the real one, each plan goes through the same pinned buffer, and nothing waits for the last.
        self._plan_on_host += 1
        self._plan_on_card[:1].copy_(self._plan_on_host, non_blocking=True)
        Cards.active.counts["flashinfer"] += 1

    def run(self, *arguments, **options):
        given, plan = self._bind("run", arguments, options), self._plan
        queries, cache = given["q"], given["paged_kv_cache"]
        cache = cache if isinstance(cache, tuple) else cache.unbind(1)
        out = torch.empty_like(queries) if given.get("out") is None else given["out"]
        heads, kv_heads, head_dim = plan["num_qo_heads"], plan["num_kv_heads"], plan["head_dim"]
        _require(queries.dtype in (torch.float16, torch.bfloat16), "queries of 16 bits")
        _require((queries.dtype, cache[0].dtype) == (plan["q_data_type"], plan["kv_data_type"]), "the planned dtypes")
        _require(queries.shape == out.shape == (self._requests[-1][0].stop, heads, head_dim), "the planned queries")
        _require(cache[0].shape[1:] == (plan["page_size"], kv_heads, head_dim), "the planned cache")
        for tokens, pages, unused in self._requests:
            keys, values = (part[pages].flatten(0, 1)[: -unused or None].float().transpose(0, 1) for part in cache)
            own = queries[tokens].float().unflatten(1, (kv_heads, -1)).permute(2, 1, 0, 3)
            index = torch.arange(keys.shape[1], device=keys.device)
            behind = index[-own.shape[2] :, None] - index
            hidden = (behind < 0) & plan.get("causal", False)
            if plan.get("window_left", -1) >= 0:
                hidden |= behind > plan["window_left"]
            scores = (own @ keys.mT * (plan.get("sm_scale") or head_dim**-0.5)).masked_fill(hidden, -torch.inf)
            out[tokens] = (scores.softmax(3) @ values).permute(2, 1, 0, 3).flatten(1, 2)
        return out


def _plain_name(name):
    return name if name == "paged_kv_cache" else name.removeprefix("paged_kv_").removesuffix("_qk")
