"""Compiles the segments of a program, and executes it."""
