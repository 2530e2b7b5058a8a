"""The bytes that each pipeline rank allocates at its peak, counted from the tensors that training makes."""
