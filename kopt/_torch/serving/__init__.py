"""What a loaded model needs. `compiled_module` and `tensors` patch nothing, and serve when no bundle is in use."""
