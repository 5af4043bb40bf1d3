"""A judge and pairs in, a table out: one file for each method."""
