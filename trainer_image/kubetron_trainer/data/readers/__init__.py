"""The one reader of text, chat and SQuAD data: from a file, a folder or a glob to passages or records.

`listing` chooses a source's files, `streams` decompresses and decodes them, `formats` parses them, and
`source` joins the three. `remote` gives them the files of a URL. Everything streams,
so memory grows with the longest record and not with a file.
"""

from kubetron_trainer.data.readers.records import DataRecord, Passage, has_surrogate
from kubetron_trainer.data.readers.source import SourceReader

__all__ = [
    "DataRecord",
    "Passage",
    "SourceReader",
    "has_surrogate",
]
