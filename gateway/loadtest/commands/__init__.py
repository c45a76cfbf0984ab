"""The subcommands of the queue test."""
