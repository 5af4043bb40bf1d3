"""DataFrames in, figures and text out."""
