"""Importers: each reduces one tool's tensors to codes, scales, zeros and offsets."""
