"""The queue of runs, and their gang scheduling."""
