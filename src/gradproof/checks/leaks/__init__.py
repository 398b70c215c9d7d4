"""What does a prediction read that it must not? One forward pass is taped, and probed at the stop."""
