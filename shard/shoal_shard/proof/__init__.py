"""Before a shard serves: each tuned operation against its plain twin, and a graph's replay against an eager step."""
