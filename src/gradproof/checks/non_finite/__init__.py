"""Where a NaN or an inf begins."""
