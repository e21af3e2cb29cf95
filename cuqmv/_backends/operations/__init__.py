"""A record for each operation, with its meaning in NumPy. gpu/prepare.py gives each its steps."""
