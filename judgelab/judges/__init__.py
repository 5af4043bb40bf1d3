"""Load a model, build its prompt, find its answer tokens, train an adapter."""
