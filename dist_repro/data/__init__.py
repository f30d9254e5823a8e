"""Which samples make each batch, and how far training has read. No framework is involved."""
