"""The public operations. They check their arguments, and pass a call to the weight's device."""
