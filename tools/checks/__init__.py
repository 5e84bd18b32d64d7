"""Checks on the series. They run from a checkout and are not installed."""
