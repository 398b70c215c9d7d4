"""Whether what gets a gradient is updated, and only once."""
