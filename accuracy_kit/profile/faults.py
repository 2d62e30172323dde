"""The names of the faults that `run --inject` swaps in."""

FAULTS = (
    "stale-weights",
    "unordered-refresh",
    "norm-counts-replicas",
    "norm-drops-shards",
    "norm-skips-expert-gtp",
    "combine-row-by-node",
    "clip-disabled",
)
