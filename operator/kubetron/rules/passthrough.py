"""What `megatron` passes through must be Megatron's, and must suit the rest of the recipe."""
