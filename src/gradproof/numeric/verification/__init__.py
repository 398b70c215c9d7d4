"""`verify`: is the gradient the derivative?"""
