"""What runs in production. Imports only `bundle` and `graph`."""
