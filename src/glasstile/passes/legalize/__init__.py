"""Per-thread code is put in the form that a printer can spell without deciding anything."""
