"""The part of `gradproof compare` that runs in the programs' processes."""
