"""`shoal doctor`."""

import faulthandler
import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from shoal_cli import serve_settings
from shoal_cli.main import SHARD_PACKAGES
from shoal_cli.terminal import printable, warn
from shoal_router.settings import RouterSettings
from shoal_shard.config.settings import EngineSettings
from shoal_shard.errors import LaunchError
from shoal_shard.preflight.facts import HostFacts, gather_host_facts
from shoal_shard.preflight.findings import Finding
from shoal_shard.preflight.host import check_host
from shoal_shard.preflight.node import check_node, check_port, check_ranks
from shoal_shard.preflight.report import describe_environment, redact
from shoal_shard.proof.findings import remedy, worst_by_op

_NO_MODEL = "none"


@dataclass(frozen=True)
class DoctorOptions:
    model_path: Annotated[str, "A folder or hub name. With one, its config and memory plan are checked.", "--model"] = (
        _NO_MODEL
    )
    kernels: Annotated[bool, "Only compare each tuned kernel with its plain twin, at the shapes of --model-path."] = (
        False
    )


# All of `serve`'s flags are taken, so that its command line works as it is.
SETTINGS = (DoctorOptions, *serve_settings.SETTINGS)
FIXED = serve_settings.FIXED  # Of the router's flags, the ports are checked.


def run(options: DoctorOptions, settings: EngineSettings, routing: RouterSettings, *_: object) -> int:
    def show(line: str) -> None:
        print(printable(redact(line, os.environ)), flush=True)

    if options.kernels and settings.model.model_path == _NO_MODEL:
        warn("shoal doctor: --kernels needs --model-path, whose config.json gives the shapes.")
        return 2
    facts = gather_host_facts()
    show("Environment")
    for line in describe_environment(facts, os.environ):
        show(f"  {line}")
    show("\nKernels" if options.kernels else "\nChecks")
    findings = _prove(facts, settings) if options.kernels else _examine(facts, settings, routing)
    for finding in findings:
        show(f"  {finding.level:8}{finding}")
    return int(any(finding.level == "error" for finding in findings))


def _prove(facts: HostFacts, settings: EngineSettings) -> list[Finding]:
    """A finding for each operation, from its worst trial."""
    if errors := [finding for finding in check_host(facts, settings) if finding.level == "error"]:
        return errors
    from shoal_shard.rank.diagnosis import prove_node

    faulthandler.enable(2)  # A kernel that crashes takes this process with it.
    try:
        results = prove_node(settings)
    except LaunchError as error:
        return [Finding("Start", "error", str(error), "`shoal doctor` without --kernels checks the rest.")]
    findings = []
    for worst in worst_by_op(results):
        if worst.passed:
            trials = sum(each.op == worst.op for each in results)
            fact = f"Off by at most {worst.error:.2%}, where rounding explains {worst.tolerance:.1%}. Trials: {trials}."
            findings.append(Finding(worst.op, "ok", fact))
        else:
            findings.append(Finding(worst.op, "error", worst.fault, f"Add {remedy(settings, [worst.op])}"))
    return findings or [Finding("Kernels", "ok", "With these flags, every kernel is a plain one.")]


def _examine(facts: HostFacts, settings: EngineSettings, routing: RouterSettings) -> list[Finding]:
    findings, settings = check_node(facts, settings)
    host_is_sound = all(finding.level != "error" for finding in findings)
    ports = [(routing.host, routing.port, "--port"), (routing.host, routing.grpc_port, "--grpc-port")]
    if settings.topology.nnodes > 1 and settings.topology.node_rank == 0:
        ports.append((*settings.topology.meeting_point(), "--dist-init-addr"))
    findings += [check_port(*port) for port in ports if port[1]]
    if missing := [name for name in SHARD_PACKAGES if not find_spec(name)]:
        fact = f"Without {', '.join(missing)}, this install can run a router but no shard."
        return [*findings, Finding("Shard", "warning", fact, 'To serve models here: pip install ".[shard]"')]
    dtype: str = settings.precision.dtype
    if settings.model.model_path != _NO_MODEL:
        try:
            memory, stored_dtype = _check_model(settings)
            dtype = stored_dtype if dtype == "auto" else dtype
            findings.append(memory)
        except LaunchError as error:
            findings.append(Finding("Model", "error", str(error), "`shoal plan` checks this alone."))
    return findings + check_ranks(settings.topology, settings.kernels, dtype) if host_is_sound else findings


def _check_model(settings: EngineSettings) -> tuple[Finding, str]:
    """Whether it fits, and its checkpoint's dtype. The imports are here because they need the shard's packages."""
    from shoal_cli.plan import make_plan
    from shoal_shard.memory.explain import describe_pool, describe_remedies

    config, plan, remedies = make_plan(settings)
    if plan.fits:
        return Finding("Memory", "ok", " ".join([*plan.notes, describe_pool(plan)])), config.dtype
    return Finding("Memory", "error", str(plan.refusal), "\n          ".join(describe_remedies(remedies))), config.dtype
