"""Gives the first FSDP's flat parameters back their parts."""
