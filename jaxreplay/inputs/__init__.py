"""Processes arguments before `jit`: casting, copying, packing and dispatch."""
