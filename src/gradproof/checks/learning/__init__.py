"""Is the run learning? The loss and the rate by step, what the loss is given, and what breaks."""
