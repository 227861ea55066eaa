"""Compiles for a GPU, which need not be there, and counts what the program would do."""
