"""Tables: `files` finds the cells, `cells` reads them, `columns` types them, `build` makes a data set."""

from trainkit.data.tables.build import table

__all__ = ["table"]
