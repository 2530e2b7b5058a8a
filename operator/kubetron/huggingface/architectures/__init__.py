"""The model types of transformers that Kubetron reads and writes, one in each file.

To add one, subclass the nearest in a new file, and list it in `registry.ARCHITECTURES`.
"""
