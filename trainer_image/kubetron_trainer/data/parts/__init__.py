"""Prepares a corpus in parts, which any number of processes on any number of nodes share.

`tasks` hands out work through a folder, `digests` reads files for their digests, and `tokens` tokenizes
sources. Each result is a pure function of its name and appears whole, so nothing depends on who made it, or
on how often it was made. Nothing here imports torch.
"""
