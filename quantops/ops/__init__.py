"""The operators as typed Python functions, and under other libraries' signatures. `quantops` exports them all."""
