"""ATen graphs: tracing them, cutting regions from them and stitching replacements in."""
