"""The kernel files of this family. Drafts name them, and kopt never imports them."""
