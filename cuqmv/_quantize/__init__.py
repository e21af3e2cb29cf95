"""Making weights from arrays."""
