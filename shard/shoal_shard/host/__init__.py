"""The machine that a shard runs on: processes, sockets, files and NVML. It imports no torch."""
