"""Opens, escalates and resolves incidents from scored windows, and applies feedback to them."""
