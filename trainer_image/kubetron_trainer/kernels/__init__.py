"""What computes the layers: Transformer Engine or plain torch, on a GPU or the CPU."""
