"""`kubetron data retro-index`: from text to the neighbors of each of its chunks."""
