"""The families of models, each with its datasets."""
