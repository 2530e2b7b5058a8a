"""What a run knows of its data across restarts: that the files are the same, and what it has trained on."""
