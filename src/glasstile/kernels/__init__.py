"""From a traced function to a kernel that can be called and exported."""
