"""The model types of Hugging Face that Kubetron reads and writes."""
