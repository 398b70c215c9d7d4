"""The terms of the loss: what each trains, and how strongly."""
