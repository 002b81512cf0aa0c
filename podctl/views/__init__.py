"""What the terminal shows, as pure functions of plain values."""
