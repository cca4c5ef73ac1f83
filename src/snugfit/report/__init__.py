"""What a run leaves for people to read: metrics, a page and a trace."""
