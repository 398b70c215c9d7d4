"""Does each optimizer go on stepping, with the state that it has built up?"""
