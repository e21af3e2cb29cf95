"""Planning: pure functions from a problem and a GPU's facts to a way to launch it."""
