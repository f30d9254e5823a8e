"""One transport for each way that ranks can reach each other, and the choice among them."""
