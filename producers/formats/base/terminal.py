"""What a program's output gains on its way through a terminal or a launcher."""

import re

COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
RAY_MARK = "x across cluster]"
RAY_MERGED = "Ray merged the lines of several ranks: set RAY_DEDUP_LOGS=0"
