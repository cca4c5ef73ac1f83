"""Long runs, which `make endurance` starts. Each raises if a promise is broken."""
