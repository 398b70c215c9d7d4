"""Runs a user's script under the watcher. Importing this does not import torch."""
