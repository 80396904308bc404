"""Programs that use quantops. Run one from the checkout with `python -m examples.NAME`."""
