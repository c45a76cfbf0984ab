"""Made-up traffic: arrivals, lengths and agents' sessions."""
