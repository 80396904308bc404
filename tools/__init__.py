"""Scripts that build, release and check quantops. None of this is in the wheel."""
