"""Programs that use quantops. Each runs on its own: `python examples/NAME.py`."""
