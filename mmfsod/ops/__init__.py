"""Tensor operations with fast paths. Each is tested for equivalence with a reference implementation."""
