"""Trials that hold a tuned operation against its plain twin, on made-up inputs of a model's shapes."""
