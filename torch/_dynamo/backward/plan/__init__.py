"""Cuts a captured FX graph into a program. It does not depend on a running backward."""
