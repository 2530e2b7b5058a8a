"""Writes the files that follow from the schema: the CRDs, the editors' JSON Schema and the field reference."""
