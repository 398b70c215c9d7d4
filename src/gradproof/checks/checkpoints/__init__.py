"""Whether an activation checkpoint computes the same thing twice."""
