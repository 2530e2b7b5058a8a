"""Writes the files that follow from the schema: the CRDs, a JSON Schema and the field reference."""
