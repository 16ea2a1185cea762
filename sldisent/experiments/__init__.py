"""Jobs made of several commands."""
