"""Turning float weights into integers."""
