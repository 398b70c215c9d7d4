"""`influence` and the leak assertions: what depends on what?"""
