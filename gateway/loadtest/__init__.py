"""The queue test: frozen schedules, one open-loop player, and honest reports."""
