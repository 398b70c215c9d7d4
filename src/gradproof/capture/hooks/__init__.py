"""The places where PyTorch calls us."""
