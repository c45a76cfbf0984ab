"""The I/O around the policies: HTTP, replicas, the ledger and the command line."""
