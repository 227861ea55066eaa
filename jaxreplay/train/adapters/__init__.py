"""Adapters from environment libraries to `Transition`s. Each imports its library on first use."""
