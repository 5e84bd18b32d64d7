"""Puts a patch series for PyTorch's compiler on an install, a wheel or a checkout."""

# Every interpreter imports this package on start-up, for `hook`: keep it empty.
