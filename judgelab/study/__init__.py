"""Profiles, intervals, verdicts and the notebook runner."""
