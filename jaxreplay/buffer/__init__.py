"""The buffer's state, and the modules that own its arrays."""
