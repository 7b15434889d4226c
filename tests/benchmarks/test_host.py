import json

import torch

from benchmarks import host


@torch.inference_mode()
def test_the_timed_steps_run_no_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(host.CONFIG))
    leader = host.busy_leader(tmp_path, 2)
    leader.step()  # the prefill
    logits = leader.runner.stages.logits.fill_(7)
    assert leader.step().load.graph_steps == 1
    assert logits.unique().tolist() == [7]
