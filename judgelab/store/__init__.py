"""Keep and find tables."""
