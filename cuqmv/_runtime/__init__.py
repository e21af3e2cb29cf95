"""Devices: finding them, compiling for them, launching on them, and their memory."""
