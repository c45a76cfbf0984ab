"""Reads schedules, traces and logs as people keep them. Start at `traces`."""
