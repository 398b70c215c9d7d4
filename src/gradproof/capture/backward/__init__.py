"""Records one run of the autograd engine."""
