"""What watching records, as plain data. Nothing here imports torch."""
