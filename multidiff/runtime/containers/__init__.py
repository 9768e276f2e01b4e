"""Files and sections that hold code for several targets."""
