"""Checks and corrections that turn measured responses into nearly ideal ones."""
