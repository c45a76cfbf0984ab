"""The figures of goodput that the scoreboard does not cover."""
