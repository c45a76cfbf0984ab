"""Every decision that the gateway makes. No I/O and no clock: time is an argument."""
