"""`gradproof compare`: do two programs train alike? Only `inside/` imports torch."""
