"""What every file format needs: durable writes, checksums and a progress bar."""
