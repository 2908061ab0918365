"""Writers of results, responses and drawings. docs/files.md describes the formats."""
