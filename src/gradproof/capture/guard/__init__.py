"""What stays on between recorded steps: cheap checks, which request recording or find a NaN."""
