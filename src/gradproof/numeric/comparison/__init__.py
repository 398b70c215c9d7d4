"""`compare`: round-off, or a real difference?"""
