"""What sampling gives a trainer."""
