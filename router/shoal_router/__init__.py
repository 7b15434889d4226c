"""Text in, text out: the stateless front of Shoal. It imports no torch.

A request arrives in `grpc_service` or `http.app` and goes to `router.Router.generate`. `request` turns it into token
ids and complete sampling settings. A `generation.Generation` puts that on the shard that `fleet` picks, through the
shard's `link`, and the tokens that come back become text in `output`.

The fleet finds its shards by `discovery` and picks among them by `choice`. `tally` counts what happens and `metrics`
shows it. `server` runs one router, and `workers` several on the same ports.
"""
