"""Reading measurements and writing results. docs/files.md describes the formats."""
