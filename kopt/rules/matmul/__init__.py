"""Products in 16-bit types and TF32, fused with what surrounds them."""
