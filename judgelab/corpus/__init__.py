"""Pairs, the one table reader, and the public sets."""
