"""One file per method: a judge and pairs in, a tidy DataFrame out."""
