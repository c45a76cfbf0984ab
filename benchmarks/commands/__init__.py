"""How fast the queue test is, and how far it agrees with live runs and another client."""
