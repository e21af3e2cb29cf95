"""The kinds of file: GGUF, safetensors and JSON."""
