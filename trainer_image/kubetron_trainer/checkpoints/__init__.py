"""Saving and resuming. The launcher imports `catalog`, so this file imports nothing."""
