"""The I/O around the policies: HTTP, replicas, the ledger and the command line."""

__version__ = "0.1.0"
