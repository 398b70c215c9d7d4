"""Whether a hand-written backward is the derivative of its forward."""
