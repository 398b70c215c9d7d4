"""The line to change when autograd raises."""
