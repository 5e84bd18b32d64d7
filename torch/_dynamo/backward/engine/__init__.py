"""Hands a backward to the C++ engine, and runs it eagerly if it cannot be compiled."""
