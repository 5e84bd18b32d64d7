"""Passes over a captured FX graph. They do not depend on a running backward."""
