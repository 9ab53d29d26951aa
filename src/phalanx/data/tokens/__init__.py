"""Reads the formats of token files in place: Megatron, llm.c, datatrove, NumPy and bare arrays."""
