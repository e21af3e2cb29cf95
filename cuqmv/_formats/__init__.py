"""How weights are stored: formats, and their plain and tiled layouts. It needs only NumPy."""
