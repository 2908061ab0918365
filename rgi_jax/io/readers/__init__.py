"""Readers for impulse responses and element positions. docs/files.md describes the formats."""
