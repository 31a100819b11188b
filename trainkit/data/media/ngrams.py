"""TF-IDF of a text's words and runs of characters, which works in any script and needs no download."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

MOST_TERMS, FIT_ROWS, ROWS_AT_ONCE = 30_000, 20_000, 5_000
# For each kind of term: how much of a text is read, and the arguments of scikit-learn's TfidfVectorizer.
KINDS = [
    (20_000, {"analyzer": "word", "ngram_range": [1, 2], "token_pattern": r"(?u)\b\w+\b", "sublinear_tf": True}),
    (500, {"analyzer": "char_wb", "ngram_range": [2, 5], "sublinear_tf": True}),
]
Vocabulary = dict[str, Any]  # plain data: `characters`, `options`, and the `terms` with their `idf`


def fit(texts: Sequence[str | None]) -> list[Vocabulary]:
    """Each has its terms from the most common to the rarest."""
    texts, found = texts[:: len(texts) // FIT_ROWS + 1], []
    for characters, options in KINDS:
        vectorizer = _vectorizer(options, min_df=min(2, len(texts)), max_features=MOST_TERMS)
        try:
            vectorizer.fit(_cut(texts, characters))
        except ValueError:  # no term occurs twice
            continue
        order = np.argsort(vectorizer.idf_, kind="stable")
        terms, idf = vectorizer.get_feature_names_out()[order].tolist(), vectorizer.idf_[order].round(4).tolist()
        found.append({"characters": characters, "options": options, "terms": terms, "idf": idf})
    return found


def transform(vocabularies: list[Vocabulary], texts: Sequence[str | None], width: int) -> Any:
    """A sparse (texts, width). Terms are dealt round its columns, with alternating signs, so that they rarely mislead.

    A few thousand columns lose next to nothing, and are few enough for a dense layer.
    """
    from scipy import sparse

    parts = []
    for each, direction in zip(vocabularies, (1, -1)):  # from either end, which keeps their common terms apart
        vectorizer, places = _vectorizer(each["options"], vocabulary=each["terms"]), np.arange(len(each["terms"]))
        vectorizer.idf_ = np.array(each["idf"])
        signs, columns = 1 - 2 * (places // width % 2), np.arange(width)[::direction][places % width]
        dealt = sparse.csr_matrix((signs, (places, columns)), (len(places), width))
        parts.append((each["characters"], vectorizer, dealt))

    def block(some: Sequence[str | None]) -> Any:
        found = (vectorizer.transform(_cut(some, characters)) @ dealt for characters, vectorizer, dealt in parts)
        return sum(found, sparse.csr_matrix((len(some), width))).astype(np.float32)

    return sparse.vstack([block(texts[row : row + ROWS_AT_ONCE]) for row in range(0, len(texts), ROWS_AT_ONCE)], "csr")


def _vectorizer(options: dict[str, Any], **more: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(**options | {"ngram_range": tuple(options["ngram_range"])}, **more)


def _cut(texts: Sequence[str | None], characters: int) -> Iterator[str]:
    return ((text or "")[:characters] for text in texts)
