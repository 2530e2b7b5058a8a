"""Builds the index of a RETRO corpus."""
