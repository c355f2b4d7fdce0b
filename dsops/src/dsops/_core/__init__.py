"""What every op shares: its declaration, checks, launch and registration with torch."""
