"""Streams of tokens in OpenAI's protocol: reading them, and joining a second reply to one that was cut."""
