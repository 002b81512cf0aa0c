"""One reader for each file format."""

from trainer.data.formats.array_record import ArrayRecordReader
from trainer.data.formats.arrow import ArrowReader
from trainer.data.formats.csv_table import CsvReader
from trainer.data.formats.lines import JsonLinesReader, TextLinesReader, WholeTextReader
from trainer.data.formats.parquet import ParquetReader
from trainer.data.formats.reader import Reader, Wanted
from trainer.data.formats.tfrecord import TfRecordReader
from trainer.data.sources.data_file import Piece
from trainer.data.sources.storage import Storage
from trainer.spec.sources.files import Format, format_of

_READERS: dict[Format, type[Reader]] = {
    "jsonl": JsonLinesReader,
    "text": TextLinesReader,
    "csv": CsvReader,
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "array_record": ArrayRecordReader,
    "tfrecord": TfRecordReader,
}


def reader_for(piece: Piece, storage: Storage, wanted: Wanted) -> Reader:
    file_format = format_of(piece.file.path)
    is_whole = file_format == "text" and wanted.source.document == "file"
    return (WholeTextReader if is_whole else _READERS[file_format])(piece, storage, wanted)
