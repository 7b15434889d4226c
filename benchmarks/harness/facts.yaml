# A tiny task for lm-evaluation-harness, to compare two back ends on. Its items are model-written and model-labelled.
task: shoal_facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/harness/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
  - metric: acc_norm
