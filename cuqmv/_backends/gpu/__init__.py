"""From a call to its launches."""
