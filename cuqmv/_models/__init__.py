"""What lies behind cuqmv.models."""
