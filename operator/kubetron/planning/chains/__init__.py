"""Recipes that start from other runs: what they inherit, and where their pods find those runs."""
