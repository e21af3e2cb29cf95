"""The weights that users hold."""
