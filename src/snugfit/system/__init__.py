"""What Linux says about this process, its limits and its drives."""
