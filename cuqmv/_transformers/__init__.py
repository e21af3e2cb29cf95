"""What cuqmv.transformers is built from. It is imported only from there."""
