"""Simulated machines and a simulated board."""
