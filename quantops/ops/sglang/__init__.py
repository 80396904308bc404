"""SGLang's operators, under its signatures. Every function here can be scripted."""
