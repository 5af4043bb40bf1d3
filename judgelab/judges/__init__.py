"""Load a model, and turn texts into a prompt pair and a readout."""
