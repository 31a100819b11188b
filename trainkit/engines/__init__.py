"""What runs a chunk of optimizer steps. An engine is handed what it needs, and knows of no Lightning and no folder."""
