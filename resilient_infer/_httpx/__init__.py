"""The transports for httpx."""
