"""From a launch to the text of a batch script, and of the commands that submit it. It runs nothing."""
