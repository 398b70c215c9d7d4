"""What stays on between recorded steps: cheap checks, which wake the recorder or find a NaN."""
