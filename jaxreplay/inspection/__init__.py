"""Reads a buffer for people: its contents, its statistics, printing, and `assert_in_place`."""
