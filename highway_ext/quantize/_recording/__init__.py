"""Records what a model's own Python computes on real data."""
