"""Carrying out a call whose arguments have been checked, on the CPU or on a GPU."""
