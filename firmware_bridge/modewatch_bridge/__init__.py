"""The wire protocol and sensor drivers, shared by host and board."""
