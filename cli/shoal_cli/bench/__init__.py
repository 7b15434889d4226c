"""`shoal bench`. `command` hands `workloads` to `workers`, which send them to `targets`; `report` sums up."""
