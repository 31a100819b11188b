"""The engine that runs a whole chunk of steps in one native call."""
