"""The commands of `kubetron`, with their options."""
