"""Pairs of summaries: their types, readers and attacks."""
