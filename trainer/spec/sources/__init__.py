"""What a source's keys mean: file formats, field paths and `where`."""
