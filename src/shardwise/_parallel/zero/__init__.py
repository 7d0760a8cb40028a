"""ZeRO: optimizer state, gradients and parameters cut along a data parallel mesh dim."""
