"""Which rank this process is, and bytes between ranks."""
