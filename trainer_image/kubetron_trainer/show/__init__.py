"""`kubetron data show`: a recipe's first samples and the counts of its sources, by the trainer's own code.

`preview` opens the data as a run does, `samples` turns a sample back into text, and `view` prints it.
"""
