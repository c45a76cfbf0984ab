"""The simulator beside published measurements."""
