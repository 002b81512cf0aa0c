"""The meaning of a data source's keys: file formats, field paths and `where`."""
