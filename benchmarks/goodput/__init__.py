"""Goodput with learned limits, against the best fixed cap found in hindsight."""
