"""The normal form: programs that mean the same become the same IR before anything is scheduled."""
