"""What only Triton has: sequences, shared memory, model control, limits on batches, and shared streams."""
