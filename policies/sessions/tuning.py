"""The constants that the session gate is tuned by. docs/method.md has what each earns."""

LEAST_TOKENS = 4096
"""A shorter prompt is cheap to read again, and is followed as no session."""

MOST_DISPLACED = 0.25
"""What a prompt may push out at once, in sessions' time. Under 1, since its own read stalls too."""

HEADROOM = 0.1
"""The share of a cache that is left for its residents to grow into."""

MOST_REREADING = 1 / 4
"""The share of a replica's time that keeping to the longest wait may take. Past it, waits grow."""

READS_PER_STEP = 250
"""The prompt tokens that an engine reads in the time of one decoding step, roughly."""
