"""From a launch to the text of its batch scripts, and of the commands that submit them. It runs nothing."""
