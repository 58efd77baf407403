"""The project's own seeded trials of the guarantees."""
