"""The queue test: frozen schedules, one open-loop player, and honest reports.

A `schedule` comes from `inputs/` or `synthetic/`. A `trial` has the `player` send it through
`live/` or `virtual/`, and returns the `records` as one of the `runs`, which `reports/` shows.
`sizing/`, `rivals/` and `scoreboard/` are made of many trials. `commands/` has the flags.
"""
