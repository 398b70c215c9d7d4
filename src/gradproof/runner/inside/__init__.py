"""The part of `gradproof run` that lives in the script's own processes."""
