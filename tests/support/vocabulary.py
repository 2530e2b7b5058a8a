"""A WordPiece vocabulary that needs no download."""

import re
import string
from collections import Counter
from pydoc_data.topics import topics

# Padding is not 0 here, and 0 is a common word: Megatron's padding mask would be wrong if it knew [PAD].
SPECIAL = ["the", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS, SEP, MASK = 3, 4, 5


def write_wordpiece(folder, size=200):
    pieces = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *'.,"()']
    common = Counter(re.findall("[a-z]{2,}", " ".join(topics.values()).lower())).most_common(size)
    words = list(dict.fromkeys([*SPECIAL, *pieces, *(word for word, _ in common)]))[:size]
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    return {"type": "wordpiece", "path": str(folder)}
