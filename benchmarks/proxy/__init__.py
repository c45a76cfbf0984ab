"""What the gateway itself costs. Linux only, and all on loopback."""
