"""Where the gradient is cut off, and which parameters it never reaches."""
