"""Running a launcher's peers on other hosts over ssh."""
