"""Makes a finding of what stands out in the course of a guarded run."""
