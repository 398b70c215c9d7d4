"""Whether the ranks of a data-parallel run train one model."""
