"""Other libraries' arrays and streams."""
