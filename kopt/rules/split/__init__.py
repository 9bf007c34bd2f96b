"""float32 products on float16 tensor cores, at float32's accuracy."""
