"""Make a corrupt text, by rule or with a language model."""
