"""What a step did, as plain records."""
