"""Records of what a server was asked, and the demand that they show."""
