"""Parts of replacements. Rules read these files as text, so each keeps to the allow-list."""
