"""The kernel files that several families use. Drafts name them, and kopt never imports them."""
