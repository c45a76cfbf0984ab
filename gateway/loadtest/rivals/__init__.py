"""Other ways to admit and route requests, as fronts for `replay`. None uses `policies`."""
