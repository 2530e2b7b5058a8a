"""Saves and loads checkpoints. `storage.checkpoint_store` lists, commits and prunes their folders."""
