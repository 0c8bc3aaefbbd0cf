"""Gangs: submitting them, and what their ranks run in."""
