"""The layers that architectures share. Each reads its tensors, and adds operations to a pass."""
