"""What cuqmv.torch is built from. It is imported from there, or while torch.compile traces."""
