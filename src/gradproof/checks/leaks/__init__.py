"""What a prediction reads that it must not. One forward pass is taped, and probed at the stop."""
