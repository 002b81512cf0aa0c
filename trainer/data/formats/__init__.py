"""One reader for each file format."""

from trainer.data.formats.columnar import ArrowReader, ParquetReader
from trainer.data.formats.csv_table import CsvReader
from trainer.data.formats.lines import JsonLinesReader, TextLinesReader, WholeTextReader
from trainer.data.formats.reader import Reader, ReadOptions
from trainer.data.formats.records import ArrayRecordReader, TfRecordReader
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


def reader_for(piece: Piece, storage: Storage, options: ReadOptions) -> Reader:
    file_format = format_of(piece.file.path)
    is_whole = file_format == "text" and options.source.document == "file"
    return (WholeTextReader if is_whole else _READERS[file_format])(piece, storage, options)
