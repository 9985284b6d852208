"""Settings from outside code: variables, a file, and the options of `resilient-infer run`."""
