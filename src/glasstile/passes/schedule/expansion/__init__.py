"""From a schedule to code: prologue, steady state and epilogue, the waits for products, and a check of both."""
