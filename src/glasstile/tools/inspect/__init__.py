"""Memory traffic, barriers and the HTML report of a kernel."""
