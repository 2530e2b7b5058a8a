"""Writes the files that follow from the schema: the CRDs and the field reference."""
