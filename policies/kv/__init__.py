"""KV memory: what requests will hold of a pool, and what a pool has cached."""
