"""From a checkpoint of any layout to a folder that transformers loads."""
