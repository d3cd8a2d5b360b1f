"""The SQLite database under the index: its tables, its connections, and what it needs from the disk."""
