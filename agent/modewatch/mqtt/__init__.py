"""Messages, the outbox, the broker connection and signed commands."""
