"""The rules of the normal form that concern products, and the statements between them."""
