"""`Run`: a stepper, and the observers that trace, save and stop it."""
