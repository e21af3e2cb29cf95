"""Speed measurements. docs/speed.md gives the method and the commands."""
