"""Data for supervised fine-tuning (SFT): prompts with their answers."""
