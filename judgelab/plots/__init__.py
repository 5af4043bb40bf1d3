"""The shared style, and the figures and widgets of the core's tables."""
