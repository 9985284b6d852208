"""What only Triton has: sequences, shared memory, model control, and streams that many requests share."""
