"""Records one tensor operation."""
