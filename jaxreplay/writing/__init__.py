"""The public functions that return a `State`."""
