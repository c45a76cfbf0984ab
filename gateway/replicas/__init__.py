"""The replicas: where they are, whether they are up, and what they say of themselves."""
