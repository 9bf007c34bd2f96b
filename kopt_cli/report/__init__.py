"""`kopt report`: a bundle as a page or as Markdown."""
