"""Reads the quantized weights that other projects store."""
