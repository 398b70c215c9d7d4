"""PyTorch code that capture and numeric share. Importing this does not import torch."""
