"""cuqmv's own files."""
