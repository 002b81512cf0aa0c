"""List and open files, wherever they are: a disk, a bucket, the Hub or a TFDS folder."""
