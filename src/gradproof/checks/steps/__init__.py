"""The order of zero_grad, backward, clipping and step."""
