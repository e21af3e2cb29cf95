"""What cuqmv.torch is built from. It is imported only from there."""
